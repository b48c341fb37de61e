// The micro-batches of a run's rounds. The owner of each data set plans and announces its part of
// each round; the others check that it is the one that they expect.
#pragma once

#include "runtime/engine/Broadcaster.h"
#include "runtime/engine/LinkWatch.h"
#include "runtime/engine/RoundOrder.h"

#include <deque>
#include <set>

namespace neb {

struct Round {
  proto::Round::Kind kind = proto::Round::TRAIN;
  std::vector<MicroBatch> batches; ///< In the order of their data sets.
  proto::Survey survey = proto::NO_SURVEY;
  CodecBits codecBits;
};

class RoundPlanner {
public:
  /// An evaluation that is due at `start` is repeated, as its checkpoint may have come first.
  RoundPlanner(LocalCloud &cloud, Broadcaster &notices, LinkWatch &links, Progress start);

  void receive(CloudId origin, proto::Round announcement);
  void receive(CloudId origin, const proto::Lengths &lengths);
  /// The round that follows the last completed one, once all its parts are known.
  Result<std::optional<Round>> next(bool wantsPause);
  void complete();

  Progress progress() const { return reached.progress; }
  bool isEvaluating() const { return order.at(reached).takesEvalRows(); }
  bool isPauseAnnounced() const;
  /// The owners whose parts of the next round are missing.
  std::set<CloudId> awaited() const;

private:
  using Position = RoundPosition;

  /// What is known of the coming rounds of one data set.
  struct Lookahead {
    std::deque<proto::Round> announced; ///< If another cloud owns it.
    std::deque<Round> planned;          ///< If this one does.
    /// If it is paired: the lengths that the cloud which plans for both has yet to use,
    std::deque<RowLengths> lengths;
    size_t roundsMeasured = 0; ///< and how many of the coming rounds its owner has sent them for.
    Position unplanned;        ///< Where the owner's work on it ends.
  };

  proto::Round::Kind kindAt(const Position &position) const { return order.at(position).kind; }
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
  LinkWatch &links;
  RoundOrder order;
  size_t roundsAhead = 0;
  Position reached;
  std::vector<Lookahead> lookaheads; ///< By data set.
  /// The data sets that have graphs, and an owner that is not away. The first leads.
  std::vector<size_t> present;
};

} // namespace neb
