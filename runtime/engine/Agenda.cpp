#include "runtime/engine/Agenda.h"

#include "runtime/data/RowOrder.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace neb {
namespace {

/// An evaluation goes in rounds, so that a stop need not wait for its end. The pipeline drains
/// between rounds, which so many batches make up for.
constexpr uint64_t kEvalBatchesPerRound = 64;

/// Folds a setting into a history. The multiplier is FNV's prime.
uint64_t digest(uint64_t history, double setting) {
  return std::rotl((history ^ std::bit_cast<uint64_t>(setting)) * 0x100000001b3, 29);
}

} // namespace

proto::Round announcementOf(const Round &round) {
  proto::Round announcement;
  announcement.set_kind(round.kind);
  for (const MicroBatch &batch : round.batches) {
    proto::MicroBatch &entry = *announcement.add_micro_batches();
    entry.set_graph(batch.graph);
    if (round.kind == proto::Round::EVALUATE)
      for (const MicroBatch::Row &row : batch.rows)
        entry.add_rows(row.index);
  }
  return announcement;
}

Agenda::Agenda(LocalCloud &cloud, Progress start) : cloud(cloud) { reach(start); }

void Agenda::reach(Progress progress) {
  reached = progress;
  evalRowsLeft = cloud.evaluatesAt(reached.step) ? cloud.bundle.data().eval().rows() : 0;
}

proto::Round::Kind Agenda::nextKind() const {
  if (isEvaluating())
    return proto::Round::EVALUATE;
  return reached.step < cloud.settings.steps ? proto::Round::TRAIN : proto::Round::FINISH;
}

Result<Round> Agenda::plan(bool pause) {
  Round round{pause && nextKind() != proto::Round::FINISH ? proto::Round::PAUSE : nextKind()};
  if (round.kind == proto::Round::TRAIN) {
    int64_t step = reached.step + 1;
    NEB_TRY(cloud.trainData->refresh());
    NEB_ASSIGN(round.batches, cloud.trainData->cut(rowsOfStep(cloud.bundle.data(), step), step));
  } else if (round.kind == proto::Round::EVALUATE) {
    NEB_ASSIGN(round.batches, planEvaluation());
  }
  return round;
}

Result<std::vector<MicroBatch>> Agenda::planEvaluation() {
  NEB_TRY(cloud.evalData->refresh());
  const proto::Data &data = cloud.bundle.data();
  uint64_t first = data.eval().rows() - evalRowsLeft;
  uint64_t end = first + std::min(evalRowsLeft, kEvalBatchesPerRound * data.batch_size());
  std::vector<MicroBatch> batches;
  for (; first < end; first += data.batch_size()) {
    std::vector<uint64_t> rows(std::min<uint64_t>(data.batch_size(), end - first));
    std::iota(rows.begin(), rows.end(), first);
    NEB_ASSIGN(std::vector<MicroBatch> parts, cloud.evalData->cut(rows, reached.step));
    std::ranges::move(parts, std::back_inserter(batches));
  }
  return batches;
}

Result<Round> Agenda::follow(const proto::Round &announcement) const {
  Round round{announcement.kind()};
  bool isEvaluation = round.kind == proto::Round::EVALUATE;
  bool isValid = round.kind == nextKind() || round.kind == proto::Round::PAUSE;
  for (const proto::MicroBatch &entry : announcement.micro_batches()) {
    isValid = isValid && entry.graph() < cloud.program.graphs.size();
    if (!isValid)
      break;
    const proto::Graph &graph = cloud.bundle.graphs(int(entry.graph()));
    isValid = graph.kind() == (isEvaluation ? proto::Graph::EVAL : proto::Graph::TRAIN) &&
              uint32_t(entry.rows_size()) <= graph.rows();
    MicroBatch &batch = round.batches.emplace_back(MicroBatch{entry.graph()});
    for (uint64_t row : entry.rows()) {
      isValid = isValid && row < cloud.bundle.data().eval().rows();
      batch.rows.push_back({row});
    }
  }
  if (!isValid)
    return systemFailure("cloud \"{}\" announced a round that cannot follow step {}",
                         cloud.nameOf(cloud.bundle.data().owner()), reached.step);
  return round;
}

void Agenda::complete(const Round &round) {
  if (round.kind == proto::Round::EVALUATE) {
    for (const MicroBatch &batch : round.batches)
      evalRowsLeft -= std::min<uint64_t>(evalRowsLeft, batch.rows.size());
  } else if (round.kind == proto::Round::TRAIN) {
    int64_t step = reached.step + 1;
    reach({step, digest(digest(reached.history, cloud.settings.learningRateAt(step)),
                        cloud.settings.clipNorm)});
  }
}

} // namespace neb
