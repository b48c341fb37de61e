#include "runtime/engine/RoundOrder.h"

#include "runtime/data/RowOrder.h"
#include "support/FlowControl.h"

#include <bit>
#include <numeric>

namespace neb {
namespace {

uint64_t rowsPerPortion(const proto::Data &data) { return kBatchesPerRound * data.batch_size(); }

} // namespace

uint64_t extendHistory(uint64_t history, double setting) {
  constexpr uint64_t kPrimeOfFnv = 0x100000001b3;
  return std::rotl((history ^ std::bit_cast<uint64_t>(setting)) * kPrimeOfFnv, 29);
}

RoundOrder::RoundOrder(const LocalCloud &cloud) : cloud(cloud) {
  for (size_t index = 0; index < dataSetCount(cloud.bundle); ++index) {
    const proto::Data &data = dataSet(cloud.bundle, index);
    if (data.has_paired_with())
      continue;
    uint64_t size = rowsPerPortion(data);
    trainPortions = std::max(trainPortions, (data.train().rows() + size - 1) / size);
    evalPortions = std::max(evalPortions, (data.eval().rows() + size - 1) / size);
  }
  for (const proto::Graph &graph : cloud.bundle.graphs())
    surveys.insert(graph.survey());
}

RoundPurpose RoundOrder::at(const RoundPosition &position) const {
  using proto::Round;
  int64_t step = position.progress.step;
  uint64_t index = position.index;
  for (auto [survey, portions] :
       {std::pair(proto::TRAIN_AT_START, trainPortions), {proto::EVAL_AT_START, evalPortions}}) {
    if (step > 0 || !surveys.contains(survey))
      continue;
    if (index < portions)
      return {Round::SURVEY, survey, index};
    index -= portions;
  }
  if (cloud.evaluatesAt(step)) {
    uint64_t each = surveys.contains(proto::EVALUATION) ? 2 : 1;
    if (index < each * evalPortions)
      return index % each + 1 < each
                 ? RoundPurpose{Round::SURVEY, proto::EVALUATION, index / each}
                 : RoundPurpose{Round::EVALUATE, proto::NO_SURVEY, index / each};
    index -= each * evalPortions;
  }
  if (step >= cloud.lastStep())
    return {Round::FINISH};
  if (index == 0 && surveys.contains(proto::STEP))
    return {Round::SURVEY, proto::STEP};
  return {Round::TRAIN};
}

RoundPosition RoundOrder::after(const RoundPosition &position) const {
  if (at(position).kind != proto::Round::TRAIN)
    return {position.progress, position.index + 1};
  int64_t step = position.progress.step + 1;
  return {{step, extendHistory(
                     extendHistory(position.progress.history, cloud.settings.learningRateAt(step)),
                     cloud.settings.clipNorm)}};
}

std::vector<uint64_t> RoundOrder::rowsAt(size_t index, const RoundPosition &position) const {
  const proto::Data &data = dataSet(cloud.bundle, index);
  RoundPurpose purpose = at(position);
  if (!purpose.portion)
    return rowsOfStep(data, position.progress.step + 1);
  uint64_t first = *purpose.portion * rowsPerPortion(data);
  uint64_t end = std::min((purpose.takesEvalRows() ? data.eval() : data.train()).rows(),
                          first + rowsPerPortion(data));
  std::vector<uint64_t> rows(std::max(end, first) - first);
  std::iota(rows.begin(), rows.end(), first);
  return rows;
}

} // namespace neb
