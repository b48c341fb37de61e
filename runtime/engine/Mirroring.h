// Copies a cloud's checkpoints to another cloud in their link's idle time, and back if its own are
// lost. Only checkpoints that all clouds hold are copied, so a mirror is a step to resume from.
#pragma once

#include "runtime/engine/Broadcaster.h"
#include "runtime/engine/Rendezvous.h"

#include <deque>
#include <map>

namespace neb {

class Mirroring {
public:
  Mirroring(LocalCloud &cloud, Host &host, Broadcaster &notices, const Start &start);

  /// Says that all clouds hold the checkpoint of `step`. This cloud's is copied if that is due.
  void offer(int64_t step);
  /// As `offer`, for the step at which the clouds stop. It is copied at once, due or not, and an
  /// older copy that is under way is given up.
  void hurry(int64_t step);
  /// Returns `owner`'s checkpoint to it from its mirror here.
  void giveBack(CloudId owner, int64_t step);

  /// Sends a site that has been away this one's checkpoint, to have as its own.
  void lend(CloudId site, int64_t step);

  Status receive(CloudId peer, proto::Piece piece);
  void receive(CloudId peer, const proto::Receipt &receipt);
  void note(const proto::Mirrored &news);
  void advance();

  /// Set once this cloud's own checkpoint has come back, or has failed to.
  const std::optional<Status> &returned() const { return returnStatus; }
  /// Whether all mirrors that this cloud sends or keeps have reached `step`.
  bool hasReached(int64_t step) const;
  /// The clouds with which this one has yet to complete a copy of `step`, unless that has failed.
  std::set<CloudId> partners(int64_t step) const;
  /// The newest step in this cloud's mirror, or 0.
  int64_t ownStep() const { return mirrored.contains(cloud.id()) ? mirrored.at(cloud.id()) : 0; }
  /// Whether a cloud that loses its disk would, or soon might, make all resume from `step`.
  bool pins(int64_t step) const;
  bool busy() const { return jobs.busy(); }

private:
  struct Upload {
    CloudId peer = 0;
    int64_t step = 0;
    std::vector<MappedFile> files;
    Seconds started{}, reported = started;
    size_t file = 0, offset = 0;
    std::deque<size_t> unanswered; ///< The pieces' sizes.
    size_t answeredBytes = 0;
    bool failed = false;
  };

  /// `newest` is the step that the mirror has.
  bool isDue(int64_t step, int64_t newest) const;
  /// Whether the clouds end their run only once this step is mirrored.
  bool isAwaited(int64_t step) const;
  bool isStale(const Upload &upload) const;
  void report(CloudId owner, Upload &upload);
  void enqueue(int64_t step);
  /// Tells all clouds that they need not keep `step` for this cloud's mirror.
  void skip(int64_t step);
  void startUpload(CloudId owner, CloudId peer, int64_t step);
  void sendPieces(CloudId owner, Upload &upload);
  void conclude(CloudId peer, CloudId owner, int64_t step, bool isLast, const Status &status);

  LocalCloud &cloud;
  Host &host;
  Broadcaster &notices;
  Jobs jobs;
  uint64_t attempt;
  std::map<CloudId, int64_t> mirrored; ///< For each cloud with a mirror, its newest step there.
  std::map<CloudId, std::set<int64_t>> skipped; ///< And the later steps that will never be there.
  int64_t firstStep;                            ///< No earlier one is offered.
  std::map<CloudId, int64_t>
      failed; ///< By whose checkpoint it is: the last step that did not arrive.
  bool isHurrying = false;
  int64_t offered = 0;
  int64_t uploaded = 0;
  Seconds nextUpload{};
  std::map<CloudId, Upload> uploads;  ///< By whose checkpoint it is.
  std::optional<int64_t> awaitedStep; ///< Of this cloud's own checkpoint, if it is coming back.
  std::optional<CloudId> source;      ///< Where it then comes from.
  std::optional<Status> returnStatus;
};

} // namespace neb
