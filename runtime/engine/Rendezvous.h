// How the clouds agree where to start, at first and after any of them has restarted.
//
// Attempts are numbered. Each cloud enters its checkpoints in the membership of the highest attempt
// that it has heard of, and passes that on whenever it grows. All complete memberships of one
// attempt are alike, so all clouds choose the same checkpoint. Two entries for one cloud show that
// it has restarted, and whoever sees them begins the next attempt.
//
// Where data-parallel sites may leave, each also enters which others it misses. Its membership is
// complete once all the rest miss just the same. So two such groups never share a site.
#pragma once

#include "runtime/checkpoint/CheckpointStore.h"
#include "runtime/format/BundleFile.h"
#include "runtime/format/Wire.pb.h"

#include <map>
#include <optional>
#include <set>

namespace neb {

/// What every cloud makes of a complete membership.
struct Start {
  uint64_t attempt = 0;
  uint64_t run = 0; ///< See `proto::Member`.
  /// The newest checkpoint that each cloud holds, itself or in its mirror; or else step 0. Those
  /// that may be away do not count.
  Progress progress;
  std::set<CloudId> lacking;           ///< Those that hold it only in their mirror.
  std::map<CloudId, int64_t> mirrored; ///< Each mirror's newest step, up to that one.
  int64_t furthestStep = 0;            ///< The newest checkpoint that all clouds once held.
  /// Set if all clouds once held a checkpoint, and now hold none in common.
  std::optional<int64_t> lostStep;
  std::set<CloudId> away;            ///< Those that the attempt goes on without.
  std::string sites;                 ///< The newest of the sites' logs.
  int64_t promisedTerm = 0;          ///< The greatest that any of them has agreed to.
  std::set<CloudId> blank;           ///< See `Rendezvous::blank`.
  std::map<CloudId, CloudId> donors; ///< For each site that is behind: whose checkpoint it takes.
  int64_t healthyStep = 0;
  bool hasDiverged = false; ///< Then no checkpoint after `healthyStep` counts.
  bool isFinished = false;  ///< All clouds and mirrors have their results, and nothing is to do.
};

std::set<CloudId> missedBy(const proto::Member &member);

class Rendezvous {
public:
  Rendezvous(size_t cloudCount, CloudId self) : cloudCount(cloudCount), self(self) {}

  void beginNextAttempt() { begin(current.attempt() + 1); }
  void join(proto::Member member) { (*current.mutable_clouds())[self] = std::move(member); }

  /// Enters a neighbour that the attempt is to go on without, unless it has joined by itself.
  void markAway(CloudId cloud);
  bool isAway(CloudId cloud) const;
  /// The sites that this one has joined without.
  std::set<CloudId> missed() const;
  /// Those that have joined with a new folder, and so cannot say what the run has done.
  std::set<CloudId> blank() const;

  /// Returns whether our membership changed.
  bool merge(const proto::Membership &other);

  const proto::Membership &membership() const { return current; }
  bool hasJoined() const { return current.clouds().contains(self); }
  std::set<CloudId> absent() const;

  /// Needs a complete membership.
  Start decide() const;

private:
  void begin(uint64_t attempt);
  /// The sites that are present, and have had no part in the newest work or have lost it. Also
  /// finds the log of that work.
  std::set<CloudId> findSitesBehind(std::string &log) const;
  bool awaitsFirstMirror() const;

  size_t cloudCount;
  CloudId self;
  proto::Membership current;
};

} // namespace neb
