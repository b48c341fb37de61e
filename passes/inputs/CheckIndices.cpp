// Before:  %checked = neb.reshape %indices {neb.bounds = ...}
//          %rows = neb.gather %table, %checked
// After:   %rows = neb.gather %table, %indices
// and, unless the indices are proven to keep their bounds:
//          neb.output "bad_index/the table ..." %anIndexOutOfBoundsOrZero
#include "ir/Indices.h"
#include "passes/Passes.h"
#include "passes/inputs/AddedPadding.h"
#include "passes/inputs/Ranges.h"

#include <llvm/Support/FormatVariadic.h>

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_CHECKINDICESPASS
#include "passes/Passes.h.inc"

namespace {

/// Larger constants grow with the square of the length. They are reasoned about, or checked as they
/// run.
constexpr int64_t kMostEvaluatedElements = int64_t{1} << 20;

/// The indices of one ONNX node.
struct Lookup {
  ReshapeOp marker;
  IndexBounds bounds;

  Value indices() const { return ReshapeOp(marker).getInput(); }
  Location loc() const { return marker->getLoc(); }
};

SmallVector<Lookup> findLookups(GraphOp graph) {
  SmallVector<Lookup> lookups;
  for (ReshapeOp op : graph.getOps<ReshapeOp>())
    if (std::optional<IndexBounds> bounds = IndexBounds::notedOn(op))
      lookups.push_back({op, *bounds});
  return lookups;
}

/// A model that takes a stream has no data of its own, and is checked in both modes.
bool hasRows(GraphOp graph, GraphMode mode) {
  return llvm::all_of(graph.getOps<InputOp>(), [&](InputOp input) {
    return (!input.getInTrain() && !input.getInEval()) || input.getStored(mode);
  });
}

bool isInside(const Range &range, const IndexBounds &bounds) {
  llvm::ConstantRange values = range.values;
  if (bounds.ignored)
    values = values.difference(between(*bounds.ignored, *bounds.ignored));
  return between(bounds.least, bounds.most).contains(values) &&
         (!range.hasNoLabel || bounds.allow(kIgnoredLabel));
}

/// The message for an index that an extreme of the data is sure to give, if that is out of bounds.
std::optional<std::string> findFaultOfData(const Lookup &lookup, Range range, GraphMode mode) {
  if (!range.witness)
    return std::nullopt;
  StoredAttr stored = InputOp(range.witness).getStored(mode);
  int64_t least = *stored.getLeast(), most = *stored.getMost();
  // An id in the data never counts from the end: PyTorch's embeddings refuse it too.
  IndexBounds bounds = lookup.bounds;
  if (range.witness.getLimit() && range.values == between(least, most))
    bounds.least = 0;
  for (auto [index, held] : {std::pair(range.most(), most), {range.least(), least}})
    if (!bounds.allow(index))
      return llvm::formatv("index {0} is outside {1} ({2}: tensor \"{3}\" holds {4}); was the data "
                           "made for another model or tokenizer?",
                           index, bounds.subject, stored.getOrigin(), range.witness.getName(),
                           held);
  return std::nullopt;
}

/// An axis may grow with the bucket, and a bucket sees only some rows. So an extreme of the data is
/// a sure fault only if no bucket can take it.
LogicalResult refuseFaultsOfData(ArrayRef<GraphOp> graphs, GraphMode mode) {
  DenseMap<Location, size_t> refusals;
  for (GraphOp graph : graphs) {
    ConstantEvaluator constants;
    Ranges ranges(mode, /*trustsLimits=*/false, constants);
    DenseSet<Location> refused;
    for (const Lookup &lookup : findLookups(graph))
      if (auto fault = findFaultOfData(lookup, ranges.of(lookup.indices()), mode);
          fault && refused.insert(lookup.loc()).second && ++refusals[lookup.loc()] == graphs.size())
        return emitError(lookup.loc(), *fault);
  }
  return success();
}

/// One of the indices that are out of bounds, or zero, which never is.
Value buildBadIndex(Builder &b, const Lookup &lookup, Value padding) {
  Value indices = b.convert(lookup.indices(), b.ops.getI64Type());
  auto compare = [&](Predicate predicate, int64_t number) {
    return b.compare(predicate, indices, static_cast<double>(number));
  };
  Value isBad = b.binary(BinaryKind::Or, compare(Predicate::Lt, lookup.bounds.least),
                         compare(Predicate::Gt, lookup.bounds.most));
  if (lookup.bounds.ignored)
    isBad = b.binary(BinaryKind::And, isBad, compare(Predicate::Ne, *lookup.bounds.ignored));
  if (padding)
    isBad = b.binary(BinaryKind::And, isBad, b.unary(UnaryKind::Not, padding));
  Value bad = b.reshape(b.select(isBad, indices, 0), {sizeOf(indices)});
  Value most = b.reduce(ReduceKind::Max, bad, 0), least = b.reduce(ReduceKind::Min, bad, 0);
  return b.reshape(b.select(b.compare(Predicate::Gt, most, 0), most, least), {});
}

void addRunTimeCheck(const Lookup &lookup, GraphMode mode, Value padding) {
  OpBuilder ops(lookup.marker);
  Builder b(ops, lookup.loc());
  std::string name = std::string(kBadIndexPrefix) + lookup.bounds.subject;
  if (auto node = lookup.loc()->findInstanceOf<NameLoc>())
    name += " at node \"" + node.getName().str() + "\"";
  b.create<OutputOp>(name, buildBadIndex(b, lookup, padding), mode);
}

LogicalResult checkLookups(GraphOp graph, GraphMode mode, ConstantEvaluator &constants) {
  Ranges ranges(mode, /*trustsLimits=*/true, constants);
  AddedPadding padding(mode);
  for (const Lookup &lookup : findLookups(graph)) {
    Value indices = lookup.indices();
    if (isInside(ranges.of(indices), lookup.bounds))
      continue;
    const Tensor *known =
        sizeOf(indices) <= kMostEvaluatedElements ? constants.get(indices) : nullptr;
    if (!known) {
      addRunTimeCheck(lookup, mode, padding.in(indices));
      continue;
    }
    for (int64_t index : known->integers)
      if (!lookup.bounds.allow(index))
        return emitError(lookup.loc(), lookup.bounds.refuseConstant(index));
  }
  return success();
}

void eraseNotes(GraphOp graph) {
  for (Lookup &lookup : findLookups(graph)) {
    // The marker may have been the first op of its model to take the indices.
    if (Attribute cloud = lookup.marker->getDiscardableAttr(kStartsInAttr))
      for (Operation *user : lookup.marker->getUsers())
        user->setDiscardableAttr(kStartsInAttr, cloud);
    lookup.marker.replaceAllUsesWith(lookup.indices());
    lookup.marker.erase();
  }
  for (InputOp input : graph.getOps<InputOp>()) {
    input.removeInTrainAttr();
    input.removeInEvalAttr();
  }
}

struct CheckIndices : impl::CheckIndicesPassBase<CheckIndices> {
  void runOnOperation() override {
    if (failed(run(llvm::to_vector(getOperation().getOps<GraphOp>()))))
      signalPassFailure();
  }

  static LogicalResult run(ArrayRef<GraphOp> graphs) {
    constexpr GraphMode kModes[] = {GraphMode::Train, GraphMode::Eval};
    for (GraphMode mode : kModes)
      if (failed(refuseFaultsOfData(graphs, mode)))
        return failure();
    // The largest goes first, so that an error speaks of the lengths that the user knows.
    for (GraphOp graph : llvm::reverse(graphs)) {
      ConstantEvaluator constants;
      for (GraphMode mode : kModes)
        if (hasRows(graph, mode) && failed(checkLookups(graph, mode, constants)))
          return failure();
      eraseNotes(graph);
    }
    return success();
  }
};

} // namespace
} // namespace neb
