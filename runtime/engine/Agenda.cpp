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

/// The owners of further data sets announce this many rounds ahead, so that no step waits for the
/// link. It also bounds how far such a cloud can lag, and so how long a pause takes.
constexpr size_t kRoundsAhead = 4;

/// Folds a setting into a history. The multiplier is FNV's prime.
uint64_t digest(uint64_t history, double setting) {
  return std::rotl((history ^ std::bit_cast<uint64_t>(setting)) * 0x100000001b3, 29);
}

uint64_t evalRowsPerRound(const proto::Data &data) {
  return kEvalBatchesPerRound * data.batch_size();
}

/// Leaves out all that only the data's owner may know.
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

} // namespace

Agenda::Agenda(LocalCloud &cloud, Noticeboard &notices, Progress start)
    : cloud(cloud), notices(notices), announced(dataSetCount(cloud.bundle)) {
  for (size_t index = 0; index < announced.size(); ++index)
    if (const proto::Data &data = dataSet(cloud.bundle, index); data.has_eval())
      evalRounds = std::max(evalRounds, (data.eval().rows() - 1) / evalRowsPerRound(data) + 1);
  reached = unplanned = arriveAt(start);
}

Agenda::Position Agenda::arriveAt(Progress progress) const {
  return {progress, cloud.evaluatesAt(progress.step) ? evalRounds : 0};
}

Agenda::Position Agenda::after(const Position &position) const {
  if (position.evalRoundsLeft > 0)
    return {position.progress, position.evalRoundsLeft - 1};
  int64_t step = position.progress.step + 1;
  return arriveAt(
      {step, digest(digest(position.progress.history, cloud.settings.learningRateAt(step)),
                    cloud.settings.clipNorm)});
}

proto::Round::Kind Agenda::kindAt(const Position &position) const {
  if (position.evalRoundsLeft > 0)
    return proto::Round::EVALUATE;
  return position.progress.step < cloud.settings.steps ? proto::Round::TRAIN : proto::Round::FINISH;
}

void Agenda::hear(CloudId origin, proto::Round announcement) {
  if (std::optional<size_t> data = dataSetOwnedBy(cloud.bundle, origin);
      data && origin != cloud.id())
    announced[*data].push_back(std::move(announcement));
}

bool Agenda::isPauseAnnounced() const {
  return !announced[0].empty() && announced[0].back().kind() == proto::Round::PAUSE;
}

std::set<CloudId> Agenda::awaited() const {
  std::set<CloudId> owners;
  for (size_t data = 0; data < announced.size(); ++data)
    if (data != cloud.ownData && announced[data].empty())
      owners.insert(dataSet(cloud.bundle, data).owner());
  return owners;
}

Result<std::optional<Round>> Agenda::next(bool wantsPause) {
  if (cloud.ownData)
    NEB_TRY(planAhead(wantsPause));
  if (cloud.ownData != 0U && announced[0].empty())
    return std::nullopt;
  proto::Round::Kind kind = cloud.ownData == 0U ? planned[0].kind : announced[0][0].kind();
  if (kind == proto::Round::PAUSE || kind == proto::Round::FINISH)
    return takePart(0);
  if (!awaited().empty())
    return std::nullopt;

  Round round{kind};
  for (size_t data = 0; data < announced.size(); ++data) {
    NEB_ASSIGN(Round part, takePart(data));
    std::ranges::move(part.batches, std::back_inserter(round.batches));
  }
  return round;
}

Status Agenda::planAhead(bool wantsPause) {
  bool leads = cloud.ownData == 0U;
  while (planned.size() < (leads ? 1 : kRoundsAhead)) {
    Round part{kindAt(unplanned)};
    if (part.kind == proto::Round::FINISH && !leads)
      break;
    if (part.kind != proto::Round::FINISH && leads && wantsPause) {
      part.kind = proto::Round::PAUSE;
    } else if (part.kind != proto::Round::FINISH) {
      NEB_ASSIGN(part.batches, planBatches(unplanned));
      unplanned = after(unplanned);
    }
    proto::Notice notice;
    *notice.mutable_round() = announcementOf(part);
    notices.post(std::move(notice));
    planned.push_back(std::move(part));
  }
  return {};
}

Result<std::vector<MicroBatch>> Agenda::planBatches(const Position &position) {
  const proto::Data &data = dataSet(cloud.bundle, *cloud.ownData);
  int64_t step = position.progress.step;
  if (position.evalRoundsLeft == 0) {
    NEB_TRY(cloud.trainData->refresh());
    return cloud.trainData->cut(rowsOfStep(data, step + 1), step + 1);
  }

  std::vector<MicroBatch> batches;
  if (!data.has_eval())
    return batches;
  NEB_TRY(cloud.evalData->refresh());
  uint64_t first = (evalRounds - position.evalRoundsLeft) * evalRowsPerRound(data);
  uint64_t end = std::min(data.eval().rows(), first + evalRowsPerRound(data));
  for (; first < end; first += data.batch_size()) {
    std::vector<uint64_t> rows(std::min<uint64_t>(data.batch_size(), end - first));
    std::iota(rows.begin(), rows.end(), first);
    NEB_ASSIGN(std::vector<MicroBatch> parts, cloud.evalData->cut(rows, step));
    std::ranges::move(parts, std::back_inserter(batches));
  }
  return batches;
}

Result<Round> Agenda::takePart(size_t data) {
  if (data == cloud.ownData) {
    Round part = std::move(planned.front());
    planned.pop_front();
    return part;
  }
  Result<Round> part = follow(data, announced[data].front());
  announced[data].pop_front();
  return part;
}

Result<Round> Agenda::follow(size_t data, const proto::Round &announcement) const {
  Round round{announcement.kind()};
  bool isEvaluation = round.kind == proto::Round::EVALUATE;
  bool isValid = round.kind == kindAt(reached) || (round.kind == proto::Round::PAUSE && data == 0);
  for (const proto::MicroBatch &entry : announcement.micro_batches()) {
    isValid = isValid && entry.graph() < cloud.program.graphs.size();
    if (!isValid)
      break;
    const proto::Graph &graph = cloud.bundle.graphs(int(entry.graph()));
    isValid = graph.kind() == (isEvaluation ? proto::Graph::EVAL : proto::Graph::TRAIN) &&
              graph.data() == data && uint32_t(entry.rows_size()) <= graph.rows() &&
              entry.rows().empty() != isEvaluation;
    MicroBatch &batch = round.batches.emplace_back(MicroBatch{entry.graph()});
    for (uint64_t row : entry.rows()) {
      isValid = isValid && row < dataSet(cloud.bundle, data).eval().rows();
      batch.rows.push_back({row});
    }
  }
  if (!isValid)
    return systemFailure("cloud \"{}\" announced a round that cannot follow step {}",
                         cloud.nameOf(dataSet(cloud.bundle, data).owner()), progress().step);
  return round;
}

} // namespace neb
