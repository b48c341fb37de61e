// Watches how each step crosses the links. It says when one is far from its stated bandwidth, and
// in the cloud that leads the rounds, it chooses the codecs of those that adapt.
#pragma once

#include "runtime/engine/Broadcaster.h"
#include "runtime/engine/CodecChooser.h"

namespace neb {

class LinkWatch {
public:
  LinkWatch(LocalCloud &cloud, const Transport &transport, Broadcaster &notices, int64_t firstStep);

  /// What the rounds of `step` are to take. A step that is on record takes what it took then.
  CodecBits choose(int64_t step);
  /// Puts on record what the leader has chosen.
  void adopt(int64_t step, const CodecBits &bits);

  /// What has arrived so far is no part of the next step.
  void startStep();
  void endStep(int64_t step, Seconds compute, size_t microBatches);
  /// Takes any cloud's word on a step, this one's too.
  void note(const proto::Load &load);

private:
  void compareWithJob(size_t link, CloudId peer, Arrivals arrivals);
  void weigh(int64_t step, const std::vector<proto::Load> &loads);

  LocalCloud &cloud;
  const Transport &transport;
  Broadcaster &notices;
  int64_t adoptedStep;
  size_t microBatches = 1;
  std::map<CloudId, Arrivals> before;
  std::map<size_t, int> oddSteps;                      ///< In a row, by link.
  std::map<size_t, CodecChooser> choosers;             ///< By link.
  std::map<int64_t, std::vector<proto::Load>> reports; ///< By step, until all clouds have spoken.
};

} // namespace neb
