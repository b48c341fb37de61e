// The order of a run's rounds. The owner of each data set plans and announces its part of each
// round; the others check that it is the one that they expect.
#pragma once

#include "runtime/engine/Noticeboard.h"

#include <deque>
#include <set>

namespace neb {

struct Round {
  proto::Round::Kind kind = proto::Round::TRAIN;
  std::vector<MicroBatch> batches; ///< In the order of their data sets.
};

class Agenda {
public:
  /// An evaluation that is due at `start` is repeated, as its checkpoint may have come first.
  Agenda(LocalCloud &cloud, Noticeboard &notices, Progress start);

  void hear(CloudId origin, proto::Round announcement);
  /// The round that follows the last completed one, once all its parts are known.
  Result<std::optional<Round>> next(bool wantsPause);
  void complete() { reached = after(reached); }

  Progress progress() const { return reached.progress; }
  bool isEvaluating() const { return reached.evalRoundsLeft > 0; }
  bool isPauseAnnounced() const;
  /// The owners whose parts of the next round are missing.
  std::set<CloudId> awaited() const;

private:
  struct Position {
    Progress progress;
    uint64_t evalRoundsLeft = 0;
  };

  Position arriveAt(Progress progress) const;
  Position after(const Position &position) const;
  proto::Round::Kind kindAt(const Position &position) const;

  Status planAhead(bool wantsPause);
  Result<std::vector<MicroBatch>> planBatches(const Position &position);
  Result<Round> takePart(size_t data);
  Result<Round> follow(size_t data, const proto::Round &announcement) const;

  LocalCloud &cloud;
  Noticeboard &notices;
  uint64_t evalRounds = 0;
  Position reached;
  std::vector<std::deque<proto::Round>> announced; ///< By data set, but for this cloud's own.
  std::deque<Round> planned;                       ///< This cloud's own parts,
  Position unplanned;                              ///< and where they end.
};

} // namespace neb
