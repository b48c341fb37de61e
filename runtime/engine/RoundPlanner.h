// The order of a run's rounds. The owner of each data set plans and announces its part of each
// round; the others check that it is the one that they expect.
#pragma once

#include "runtime/engine/Broadcaster.h"

#include <deque>
#include <set>

namespace neb {

struct Round {
  proto::Round::Kind kind = proto::Round::TRAIN;
  std::vector<MicroBatch> batches; ///< In the order of their data sets.
};

class RoundPlanner {
public:
  /// An evaluation that is due at `start` is repeated, as its checkpoint may have come first.
  RoundPlanner(LocalCloud &cloud, Broadcaster &notices, Progress start);

  void receive(CloudId origin, proto::Round announcement);
  void receive(CloudId origin, const proto::Lengths &lengths);
  /// The round that follows the last completed one, once all its parts are known.
  Result<std::optional<Round>> next(bool wantsPause);
  void complete();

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

  /// What is known of the coming rounds of one data set.
  struct Lookahead {
    std::deque<proto::Round> announced; ///< If another cloud owns it.
    std::deque<Round> planned;          ///< If this one does.
    /// If it is paired: the lengths that the cloud which plans for both has yet to use,
    std::deque<RowLengths> lengths;
    size_t roundsMeasured = 0; ///< and how many of the coming rounds its owner has sent them for.
    Position unplanned;        ///< Where the owner's work on it ends.
  };

  Position arriveAt(Progress progress) const;
  Position after(const Position &position) const;
  proto::Round::Kind kindAt(const Position &position) const;

  /// The rows that a data set with graphs gives to the round at `position`.
  std::vector<uint64_t> rowsAt(size_t data, const Position &position) const;
  Result<const Dataset *> splitAt(size_t data, const Position &position);
  Status measureAhead(size_t paired);
  std::optional<size_t> unmeasuredPartner(size_t data) const;
  Status planAhead(size_t data, bool wantsPause);
  Result<std::vector<MicroBatch>> planBatches(size_t data, const Position &position);

  std::optional<proto::Round::Kind> nextKindOf(size_t data) const;
  Result<Round> takePart(size_t data);
  Result<Round> follow(size_t data, const proto::Round &announcement) const;

  LocalCloud &cloud;
  Broadcaster &notices;
  uint64_t evalRounds = 0;
  Position reached;
  std::vector<Lookahead> lookaheads; ///< By data set.
  /// The data sets that have graphs, and an owner that is not away. The first leads.
  std::vector<size_t> present;
};

} // namespace neb
