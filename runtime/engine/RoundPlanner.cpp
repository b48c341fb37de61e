#include "runtime/engine/RoundPlanner.h"

#include "support/FlowControl.h"

#include <algorithm>

namespace neb {
namespace {

/// Leaves out all that only the data's owner may know.
proto::Round announcementOf(const Round &round, size_t data, bool isPaired) {
  proto::Round announcement;
  announcement.set_data(data);
  announcement.set_kind(round.kind);
  announcement.mutable_codec_bits()->Add(round.codecBits.begin(), round.codecBits.end());
  for (const MicroBatch &batch : round.batches) {
    proto::MicroBatch &entry = *announcement.add_micro_batches();
    entry.set_graph(batch.graph);
    if (round.kind == proto::Round::EVALUATE || isPaired)
      for (const MicroBatch::Row &row : batch.rows)
        entry.add_rows(row.index);
  }
  return announcement;
}

proto::Notice noticeOf(const RowLengths &lengths, size_t data) {
  proto::Notice notice;
  notice.mutable_lengths()->set_data(data);
  for (const auto &[name, ofRows] : lengths) {
    proto::Lengths::Axis &axis = *notice.mutable_lengths()->add_axes();
    axis.set_name(name);
    for (int64_t length : ofRows)
      axis.add_lengths(length);
  }
  return notice;
}

} // namespace

RoundPlanner::RoundPlanner(LocalCloud &cloud, Broadcaster &notices, LinkWatch &links,
                           Progress start)
    : cloud(cloud), notices(notices), links(links), order(cloud), reached{start},
      lookaheads(dataSetCount(cloud.bundle), {.unplanned = reached}) {
  for (size_t index = 0; index < lookaheads.size(); ++index)
    if (const proto::Data &data = dataSet(cloud.bundle, index);
        !data.has_paired_with() && notices.reaches(data.owner()))
      present.push_back(index);
  // An announcement may wait behind a delayed update's tensors, on its way out and back.
  for (const proto::Graph &graph : cloud.bundle.graphs())
    roundsAhead = std::max(roundsAhead, kRoundsAhead + size_t(graph.delay()));
}

void RoundPlanner::receive(CloudId origin, proto::Round announcement) {
  size_t data = announcement.data();
  if (data < lookaheads.size() && dataSet(cloud.bundle, data).owner() == origin &&
      origin != cloud.id())
    lookaheads[data].announced.push_back(std::move(announcement));
}

void RoundPlanner::receive(CloudId origin, const proto::Lengths &lengths) {
  if (lengths.data() >= lookaheads.size() || origin == cloud.id())
    return;
  const proto::Data &data = dataSet(cloud.bundle, lengths.data());
  if (data.owner() != origin || !data.has_paired_with() || !cloud.owns(data.paired_with()))
    return;
  RowLengths &byAxis = lookaheads[lengths.data()].lengths.emplace_back();
  for (const proto::Lengths::Axis &axis : lengths.axes())
    byAxis[axis.name()].assign(axis.lengths().begin(), axis.lengths().end());
}

void RoundPlanner::complete() {
  bool isStep = kindAt(reached) == proto::Round::TRAIN;
  reached = order.after(reached);
  for (uint32_t bits : isStep ? cloud.run.codecs().at(reached.progress.step) : CodecBits())
    reached.progress.history = extendHistory(reached.progress.history, bits);
  for (CloudId site : isStep &&cloud.sitesMayLeave() ? cloud.away : std::set<CloudId>())
    reached.progress.history = extendHistory(reached.progress.history, -1.0 - site);
  for (Lookahead &lookahead : lookaheads)
    lookahead.roundsMeasured -= lookahead.roundsMeasured > 0;
}

bool RoundPlanner::isPauseAnnounced() const {
  if (present.empty())
    return false;
  const std::deque<proto::Round> &announced = lookaheads[present[0]].announced;
  return !announced.empty() && announced.back().kind() == proto::Round::PAUSE;
}

std::optional<proto::Round::Kind> RoundPlanner::nextKindOf(size_t data) const {
  const Lookahead &lookahead = lookaheads[data];
  if (!lookahead.planned.empty())
    return lookahead.planned[0].kind;
  return lookahead.announced.empty() ? std::nullopt : std::optional(lookahead.announced[0].kind());
}

std::set<CloudId> RoundPlanner::awaited() const {
  std::set<CloudId> owners;
  for (size_t data : present)
    if (!nextKindOf(data))
      owners.insert(
          dataSet(cloud.bundle, cloud.owns(data) ? unmeasuredPartner(data).value_or(data) : data)
              .owner());
  return owners;
}

Result<std::optional<Round>> RoundPlanner::next(bool wantsPause) {
  for (size_t data = 0; data < lookaheads.size(); ++data)
    if (cloud.owns(data) && dataSet(cloud.bundle, data).has_paired_with())
      NEB_TRY(measureAhead(data));
  for (size_t data : present)
    if (cloud.owns(data))
      NEB_TRY(planAhead(data, wantsPause));

  std::optional<proto::Round::Kind> kind = present.empty() ? std::nullopt : nextKindOf(present[0]);
  if (kind == proto::Round::PAUSE || kind == proto::Round::FINISH)
    return takePart(present[0]);
  if (!kind || !awaited().empty())
    return std::nullopt;

  Round round{.kind = *kind, .survey = order.at(reached).survey};
  for (size_t data : present) {
    NEB_ASSIGN(Round part, takePart(data));
    std::ranges::move(part.batches, std::back_inserter(round.batches));
    if (data == present[0])
      round.codecBits = part.codecBits;
  }
  if (!order.at(reached).portion)
    links.adopt(order.stepOf(reached), round.codecBits);
  return round;
}

Result<const Dataset *> RoundPlanner::splitAt(size_t data, const Position &position) {
  Dataset &split = (order.at(position).takesEvalRows() ? cloud.evalData : cloud.trainData).at(data);
  NEB_TRY(split.refresh());
  return &split;
}

Status RoundPlanner::measureAhead(size_t paired) {
  Lookahead &lookahead = lookaheads[paired];
  size_t first = dataSet(cloud.bundle, paired).paired_with();
  for (; lookahead.roundsMeasured < kRoundsAhead &&
         kindAt(lookahead.unplanned) != proto::Round::FINISH;
       ++lookahead.roundsMeasured, lookahead.unplanned = order.after(lookahead.unplanned)) {
    RowLengths lengths;
    if (std::vector<uint64_t> rows = order.rowsAt(first, lookahead.unplanned); !rows.empty()) {
      NEB_ASSIGN(const Dataset *split, splitAt(paired, lookahead.unplanned));
      lengths = split->lengthsOf(rows);
    }
    if (cloud.owns(first))
      lookahead.lengths.push_back(std::move(lengths));
    else
      notices.post(noticeOf(lengths, paired));
  }
  return {};
}

std::optional<size_t> RoundPlanner::unmeasuredPartner(size_t data) const {
  for (size_t paired : dataSetsPairedWith(cloud.bundle, data))
    if (lookaheads[paired].lengths.empty())
      return paired;
  return std::nullopt;
}

Status RoundPlanner::planAhead(size_t data, bool wantsPause) {
  Lookahead &lookahead = lookaheads[data];
  bool leads = data == present[0];
  while (lookahead.planned.size() < (leads ? 1 : roundsAhead)) {
    Round part{kindAt(lookahead.unplanned)};
    if (part.kind == proto::Round::FINISH && !leads)
      break;
    if (part.kind != proto::Round::FINISH && leads && wantsPause) {
      part.kind = proto::Round::PAUSE;
    } else if (part.kind != proto::Round::FINISH) {
      if (unmeasuredPartner(data))
        break;
      NEB_ASSIGN(part.batches, planBatches(data, lookahead.unplanned));
      if (leads)
        part.codecBits = links.choose(order.stepOf(lookahead.unplanned));
      lookahead.unplanned = order.after(lookahead.unplanned);
    }
    proto::Notice notice;
    *notice.mutable_round() =
        announcementOf(part, data, !dataSetsPairedWith(cloud.bundle, data).empty());
    notices.post(std::move(notice));
    lookahead.planned.push_back(std::move(part));
  }
  return {};
}

Result<std::vector<MicroBatch>> RoundPlanner::planBatches(size_t data, const Position &position) {
  std::vector<uint64_t> rows = order.rowsAt(data, position);
  RowLengths paired;
  for (size_t partner : dataSetsPairedWith(cloud.bundle, data)) {
    paired.merge(lookaheads[partner].lengths.front());
    lookaheads[partner].lengths.pop_front();
  }
  for (const auto &[axis, lengths] : paired)
    if (lengths.size() != rows.size())
      return systemFailure("the lengths along \"{}\" came for other rows than the round's", axis);

  std::vector<MicroBatch> batches;
  RoundPurpose purpose = order.at(position);
  int64_t step = order.stepOf(position);
  size_t batchSize = dataSet(cloud.bundle, data).batch_size();
  for (size_t first = 0; first < rows.size(); first += batchSize) {
    size_t count = std::min(batchSize, rows.size() - first);
    RowLengths ofBatch;
    for (const auto &[axis, lengths] : paired)
      ofBatch[axis].assign(lengths.data() + first, lengths.data() + first + count);
    NEB_ASSIGN(const Dataset *split, splitAt(data, position));
    NEB_ASSIGN(std::vector<MicroBatch> parts,
               split->cut(std::span(rows).subspan(first, count), step, ofBatch, purpose.survey));
    for (MicroBatch &part : parts)
      for (MicroBatch::Row &row : part.rows)
        row.place += int32_t(first);
    std::ranges::move(parts, std::back_inserter(batches));
  }
  return batches;
}

Result<Round> RoundPlanner::takePart(size_t data) {
  Lookahead &lookahead = lookaheads[data];
  if (cloud.owns(data)) {
    Round part = std::move(lookahead.planned.front());
    lookahead.planned.pop_front();
    return part;
  }
  Result<Round> part = follow(data, lookahead.announced.front());
  lookahead.announced.pop_front();
  return part;
}

Result<Round> RoundPlanner::follow(size_t data, const proto::Round &announcement) const {
  Round round{announcement.kind()};
  bool isEvaluation = round.kind == proto::Round::EVALUATE;
  bool listsRows = isEvaluation || !dataSetsPairedWith(cloud.bundle, data).empty();
  const proto::Data &set = dataSet(cloud.bundle, data);
  RoundPurpose purpose = order.at(reached);
  bool isValid =
      round.kind == purpose.kind || (round.kind == proto::Round::PAUSE && data == present[0]);
  if (data == present[0] && round.kind != proto::Round::PAUSE &&
      round.kind != proto::Round::FINISH) {
    round.codecBits.assign(announcement.codec_bits().begin(), announcement.codec_bits().end());
    isValid = isValid && suits(cloud.bundle, round.codecBits);
  }
  for (const proto::MicroBatch &entry : announcement.micro_batches()) {
    isValid = isValid && entry.graph() < cloud.program.graphs.size();
    if (!isValid)
      break;
    const proto::Graph &graph = cloud.bundle.graphs(int(entry.graph()));
    isValid =
        graph.kind() == (purpose.takesEvalRows() ? proto::Graph::EVAL : proto::Graph::TRAIN) &&
        graph.survey() == purpose.survey && graph.data() == data &&
        uint32_t(entry.rows_size()) <= graph.rows() && entry.rows().empty() != listsRows;
    MicroBatch &batch = round.batches.emplace_back(MicroBatch{entry.graph()});
    for (uint64_t row : entry.rows()) {
      isValid = isValid && row < (isEvaluation ? set.eval() : set.train()).rows();
      batch.rows.push_back({row});
    }
  }
  if (!isValid)
    return systemFailure("cloud \"{}\" announced a round that cannot follow step {}",
                         cloud.nameOf(set.owner()), progress().step);
  return round;
}

} // namespace neb
