// Which round comes when, and which rows it takes. Every cloud works this out alike.
#pragma once

#include "runtime/engine/LocalCloud.h"
#include "runtime/format/Wire.pb.h"

namespace neb {

struct RoundPosition {
  Progress progress;
  uint64_t index = 0; ///< Among the rounds that follow that step.
};

/// What a round is for.
struct RoundPurpose {
  proto::Round::Kind kind = proto::Round::TRAIN;
  proto::Survey survey = proto::NO_SURVEY;
  /// If it is one of several that go through a whole split: which one.
  std::optional<uint64_t> portion;

  bool takesEvalRows() const {
    return kind == proto::Round::EVALUATE || survey == proto::EVALUATION ||
           survey == proto::EVAL_AT_START;
  }
};

/// Folds a setting of a step into `Progress::history`.
uint64_t extendHistory(uint64_t history, double setting);

class RoundOrder {
public:
  explicit RoundOrder(const LocalCloud &cloud);

  RoundPurpose at(const RoundPosition &position) const;
  RoundPosition after(const RoundPosition &position) const;
  /// The step that the round is part of, or that it follows.
  int64_t stepOf(const RoundPosition &position) const {
    return position.progress.step + !at(position).portion;
  }
  /// The rows that a data set with graphs gives to that round.
  std::vector<uint64_t> rowsAt(size_t data, const RoundPosition &position) const;

private:
  const LocalCloud &cloud;
  uint64_t trainPortions = 0, evalPortions = 0; ///< Of the largest such split.
  std::set<proto::Survey> surveys;
};

} // namespace neb
