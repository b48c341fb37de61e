#include "passes/compress/Statistics.h"

#include "passes/Stages.h"

#include <fmt/format.h>

using namespace mlir;

namespace neb {
namespace {

/// The rows of the state: sums over tokens of their weights, times 1, the value and its square.
enum Row { kWeights, kValues, kSquares, kRows };

/// What is left of the sums after a step.
constexpr double kDecay = 0.9;
/// The mean is taken a little short, so that a difference between the ends' roundings dies away.
constexpr double kMeanShare = 0.99;
/// No channel counts as having less than this share of the mean variance.
constexpr double kLeastVariance = 0.01;
constexpr double kTiny = 1e-20;

ChannelShape readShape(Builder &b, VariableOp state, bool isCentred) {
  Value sums = b.read(state);
  auto row = [&](Row index) { return b.reshape(b.sliceAxis(sums, 0, index, 1), shapeOf(sums)[1]); };
  Value mean = b.div(row(kValues), b.max(row(kWeights), kTiny));
  Value variance =
      isCentred ? b.max(b.sub(row(kSquares), b.mul(mean, row(kValues))), 0) : row(kSquares);
  Value share = b.div(variance, b.max(b.mean(variance, 0), kTiny));
  return {isCentred ? b.mul(mean, kMeanShare) : b.splatLike(mean, 0),
          b.unary(UnaryKind::Sqrt, b.add(share, kLeastVariance))};
}

} // namespace

Value buildTokenWeights(Builder &b, Value tokens) {
  Value square = b.mean(b.mul(tokens, tokens), -1);
  return b.select(b.compare(Predicate::Gt, square, kTiny), b.div(1, b.max(square, kTiny)), 0);
}

void ChannelStatistics::declare(const CrossingId &id, TransferOp transfer) {
  if (has(id))
    return;
  // The name holds the cut, so that a run that is carried on to another one starts afresh there.
  ArrayAttr cuts = findOp<RouteOp>(module).getCutsAttr();
  size_t cut = std::max(id.from, id.to) - 1;
  std::string name = fmt::format(
      "neb.channels.{}.{}.{}.{}.{}.{}", id.isForward ? "forward" : "backward", id.from, id.to,
      id.width, id.ordinal, cuts && cut < cuts.size() ? cast<StringAttr>(cuts[cut]).str() : "");
  OpBuilder ops(module->getContext());
  for (FlatSymbolRefAttr device : {transfer.getSourceAttr(), transfer.getTargetAttr()}) {
    auto make = [&](VariableKind kind, const std::string &key) {
      auto variable = VariableOp::create(
          ops, transfer.getLoc(), kind, key + "@" + device.getValue().str(),
          RankedTensorType::get({kRows, id.width}, ops.getF32Type()), device, nullptr);
      variable.setStoredName(key);
      variable.setDispensable(kind == VariableKind::State);
      symbols.insert(variable, Block::iterator(*module.getOps<GraphOp>().begin()));
      return variable;
    };
    kept[id][device.getValue()] = {make(VariableKind::State, name),
                                   make(VariableKind::Accumulator, name + ".sums")};
  }
}

std::optional<CrossingId> ChannelStatistics::partnerOf(const CrossingId &id) const {
  CrossingId partner{!id.isForward, id.to, id.from, id.width};
  auto isOnly = [&](CrossingId first) {
    first.ordinal = 0;
    return has(first) && !has({first.isForward, first.from, first.to, first.width, 1});
  };
  return isOnly(id) && isOnly(partner) ? std::optional(partner) : std::nullopt;
}

ChannelShape ChannelStatistics::read(Builder &b, const CrossingId &id, StringRef device) const {
  ChannelShape shape = readShape(b, kept.at(id).at(device).state, id.isForward);
  // An error in a channel costs as much as the gradient there is large, and the other way round.
  // The product of all errors' cost and all values' size is least at the root of their ratio.
  Value ratio = shape.deviation;
  if (std::optional<CrossingId> partner = partnerOf(id))
    ratio = b.div(ratio,
                  readShape(b, kept.at(*partner).at(device).state, partner->isForward).deviation);
  shape.unit = b.unary(UnaryKind::Sqrt, ratio);
  return shape;
}

void ChannelStatistics::add(Builder &b, const CrossingId &id, StringRef device,
                            Value tokens) const {
  tokens = b.reshape(tokens, {sizeOf(tokens) / id.width, id.width});
  Value weights = buildTokenWeights(b, tokens), weighted = b.mul(tokens, weights);
  Value sums = b.concat({b.broadcast(b.sum(weights, 0), {1, id.width}), b.sum(weighted, 0),
                         b.sum(b.mul(weighted, tokens), 0)},
                        0);
  b.create<AccumulateOp>(sums, VariableOp(kept.at(id).at(device).sums).getName());
}

void ChannelStatistics::addUpdates() const {
  for (GraphOp update : graphsOf(module, GraphMode::Update))
    for (const auto &[id, ends] : kept)
      for (auto [device, end] : ends) {
        OpBuilder ops(firstStageOf(update, device).getBody()->getTerminator());
        Builder b(ops, update.getLoc());
        Value sums = b.read(end.sums);
        b.create<WriteOp>(b.add(b.mul(b.read(end.state), kDecay), sums), end.state.getName());
        b.create<WriteOp>(b.splatLike(sums, 0), end.sums.getName());
      }
}

} // namespace neb
