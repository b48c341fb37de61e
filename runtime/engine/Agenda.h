// The order of a run's rounds. The data's owner plans each round; the others check that it is the
// one that they expect.
#pragma once

#include "runtime/engine/LocalCloud.h"
#include "runtime/format/Wire.pb.h"

namespace neb {

struct Round {
  proto::Round::Kind kind = proto::Round::TRAIN;
  std::vector<MicroBatch> batches;
};

/// Leaves out all that only the data's owner may know.
proto::Round announcementOf(const Round &round);

class Agenda {
public:
  /// An evaluation that is due at `start` is repeated, as its checkpoint may have come first.
  Agenda(LocalCloud &cloud, Progress start);

  Result<Round> plan(bool pause);
  Result<Round> follow(const proto::Round &announcement) const;
  void complete(const Round &round);

  Progress progress() const { return reached; }
  bool isEvaluating() const { return evalRowsLeft > 0; }

private:
  proto::Round::Kind nextKind() const;
  Result<std::vector<MicroBatch>> planEvaluation();
  void reach(Progress progress);

  LocalCloud &cloud;
  Progress reached;
  uint64_t evalRowsLeft = 0;
};

} // namespace neb
