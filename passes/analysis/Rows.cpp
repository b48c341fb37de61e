#include "passes/analysis/Rows.h"

#include "passes/analysis/Provenance.h"
#include "passes/analysis/RowTracer.h"

#include <cmath>

using namespace mlir;

namespace neb {
namespace {

/// A guard against dividing by zero that is no larger changes no mean that a float could show.
constexpr double kLargestGuard = 1e-6;

Value withoutReshapes(Value value) {
  while (auto reshape = value.getDefiningOp<ReshapeOp>())
    value = reshape.getInput();
  return value;
}

BinaryOp matchBinary(Value value, std::initializer_list<BinaryKind> kinds) {
  auto op = withoutReshapes(value).getDefiningOp<BinaryOp>();
  return op && llvm::is_contained(kinds, op.getKind()) ? op : BinaryOp();
}

/// The two operands of `max(x, floor)`, or of the `select` that a clip becomes; or nulls.
std::pair<Value, Value> matchFloor(Value value) {
  if (BinaryOp max = matchBinary(value, {BinaryKind::Max}))
    return {max.getLhs(), max.getRhs()};
  auto select = withoutReshapes(value).getDefiningOp<SelectOp>();
  auto test = select ? select.getCondition().getDefiningOp<CompareOp>() : CompareOp();
  if (test && test.getPredicate() == Predicate::Lt && test.getLhs() == select.getOnFalse() &&
      test.getRhs() == select.getOnTrue())
    return {test.getLhs(), test.getRhs()};
  return {};
}

/// Whether `value` is a sum of integers or flags.
bool isWhole(Value value) {
  while (isFloat(value) && isa<ReshapeOp, BroadcastOp, ReduceOp, ConvertOp>(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return !isFloat(value);
}

/// A value times a constant.
struct Scaled {
  Value value;
  double factor;
};

/// Reads a loss as a weighted sum of terms, each summed over the rows.
class LossReader {
public:
  explicit LossReader(GraphOp graph) : graph(graph), tracer(graph) {}

  RowUse analyze(Value loss) {
    for (OutputOp output : graph.getOps<OutputOp>()) {
      Value value = output.getValue();
      if (rankOf(value) > 0 && shapeOf(value)[0] == rows())
        checkRows(value, sizeOf(value) / rows());
    }
    if (std::optional<CountedMean> mean = loss ? matchCounted(loss) : std::nullopt) {
      use.numbers.push_back(mean->factor);
      checkTerms(mean->sum, 1, Divisor::Count);
      checkTerms(withoutGuard(mean->count), 1, Divisor::Count);
    } else if (loss) {
      checkTerms(loss, 1, Divisor::None);
    }
    collectNumbers();
    use.sizes = tracer.listSizesOfOneRow();
    return use;
  }

  std::optional<CountedMean> matchCounted(Value loss) {
    if (std::optional<Scaled> scaled = matchScaled(loss)) {
      std::optional<CountedMean> mean = matchCounted(scaled->value);
      if (mean)
        mean->factor *= scaled->factor;
      return mean;
    }
    BinaryOp quotient = matchBinary(loss, {BinaryKind::Div});
    if (!quotient || !tracer.usesData(quotient.getRhs()) ||
        Provenance(graph, SymbolTable(graph->getParentOp()))[quotient.getRhs()].learned)
      return std::nullopt;
    return CountedMean{quotient.getLhs(), withoutFloor(quotient.getRhs())};
  }

private:
  /// What a term has been divided by on its way to the loss.
  enum class Divisor { None, Rows, Count };

  int64_t rows() { return static_cast<int64_t>(graph.getRows()); }

  void fail(RowUse::Fault fault, Operation *culprit) {
    if (use.fault == RowUse::Fault::None)
      std::tie(use.fault, use.culprit) = std::pair(fault, culprit);
  }

  /// The number that all elements of `value` are, if that is a constant.
  std::optional<double> numberOf(Value value) {
    while (isa<BroadcastOp, ReshapeOp>(value.getDefiningOp()))
      value = value.getDefiningOp()->getOperand(0);
    if (auto constant = value.getDefiningOp<ConstantOp>();
        constant && constant.getValue().isSplat())
      return Tensor(constant.getValue().resizeSplat(typeOf(value).clone({1}))).number(0);
    const Tensor *known = sizeOf(value) == 1 ? tracer.constants.get(value) : nullptr;
    return known ? std::optional(known->number(0)) : std::nullopt;
  }

  std::optional<Scaled> matchScaled(Value value) {
    if (auto unary = withoutReshapes(value).getDefiningOp<UnaryOp>();
        unary && unary.getKind() == UnaryKind::Neg)
      return Scaled{unary.getInput(), -1};
    BinaryOp op = matchBinary(value, {BinaryKind::Mul, BinaryKind::Div});
    if (!op || !isFloat(op))
      return std::nullopt;
    bool divides = op.getKind() == BinaryKind::Div;
    if (std::optional<double> number = numberOf(op.getRhs()))
      return Scaled{op.getLhs(), divides ? 1 / *number : *number};
    if (std::optional<double> number = divides ? std::nullopt : numberOf(op.getLhs()))
      return Scaled{op.getRhs(), *number};
    return std::nullopt;
  }

  /// `max(count, 1)` only guards against a batch without targets, as the update itself does.
  Value withoutFloor(Value count) {
    Value inner = withoutReshapes(count);
    if (auto convert = inner.getDefiningOp<ConvertOp>())
      inner = convert.getInput();
    auto [floored, floor] = matchFloor(inner);
    return floor && numberOf(floor) == 1 && isWhole(floored) ? floored : count;
  }

  Value withoutGuard(Value count) {
    auto [guarded, guard] = matchFloor(count);
    if (BinaryOp sum = matchBinary(count, {BinaryKind::Add}))
      std::tie(guarded, guard) = std::pair(sum.getLhs(), sum.getRhs());
    std::optional<double> size = guard ? numberOf(guard) : std::nullopt;
    return size && std::abs(*size) <= kLargestGuard ? guarded : count;
  }

  bool dividesByRows(double factor) {
    double perRow = 1 / std::abs(factor * rows());
    return perRow > 0.5 && std::abs(perRow / std::round(perRow) - 1) < 1e-6;
  }

  /// All elements of `value` are summed, and multiplied by `factor`.
  void checkTerms(Value value, double factor, Divisor divisor) {
    value = withoutReshapes(value);
    if (std::optional<Scaled> scaled = matchScaled(value)) {
      bool takesMean = divisor == Divisor::None && dividesByRows(scaled->factor);
      return checkTerms(scaled->value, factor * scaled->factor,
                        takesMean ? Divisor::Rows : divisor);
    }
    Operation *op = value.getDefiningOp();
    // A term without data, such as a penalty on the weights, is the same in each micro-batch.
    if (sizeOf(value) == 1 && !tracer.usesData(value)) {
      if (divisor == Divisor::Count)
        fail(RowUse::Fault::IsNoMean, op);
      use.numbers.push_back(factor);
      roots.insert(value);
      return;
    }
    auto reduce = dyn_cast<ReduceOp>(op);
    bool becomesFloat = isa<ConvertOp>(op) && isFloat(value) && sizeOf(value) == 1;
    if ((reduce && reduce.getKind() == ReduceKind::Sum) || becomesFloat)
      return checkTerms(op->getOperand(0), factor, divisor);
    if (sizeOf(value) > 1)
      return checkTerm(value, factor, divisor);
    if (BinaryOp sum = matchBinary(value, {BinaryKind::Add, BinaryKind::Sub})) {
      checkTerms(sum.getLhs(), factor, divisor);
      return checkTerms(sum.getRhs(), factor, divisor);
    }
    if (BinaryOp product = matchBinary(value, {BinaryKind::Mul, BinaryKind::Div})) {
      Value term = product.getLhs(), weight = product.getRhs();
      if (product.getKind() == BinaryKind::Mul && tracer.usesData(weight))
        std::swap(term, weight);
      roots.insert(weight);
      if (!tracer.usesData(weight) && isFloat(product))
        return checkTerms(term, factor, divisor);
    }
    fail(RowUse::Fault::IsNoMean, op);
  }

  void checkTerm(Value term, double factor, Divisor divisor) {
    roots.insert(term);
    // The rows are the outer or the inner part of one of its axes.
    Operation *culprit = nullptr;
    for (int64_t stride = sizeOf(term); int64_t size : shapeOf(term)) {
      stride /= std::max<int64_t>(size, 1);
      if (size % rows() != 0)
        continue;
      Operation *mixing = tracer.findMixing(term, stride * size / rows());
      if (mixing && tracer.findMixing(term, stride)) {
        culprit = culprit ? culprit : mixing;
        continue;
      }
      if (divisor == Divisor::None)
        fail(RowUse::Fault::IsNoMean, term.getDefiningOp());
      use.numbers.push_back(divisor == Divisor::Count ? factor : factor * rows());
      return;
    }
    fail(culprit ? RowUse::Fault::MixesRows : RowUse::Fault::IsNoMean,
         culprit ? culprit : term.getDefiningOp());
  }

  void checkRows(Value value, int64_t stride) {
    roots.insert(value);
    if (Operation *culprit = tracer.findMixing(value, stride))
      fail(RowUse::Fault::MixesRows, culprit);
  }

  void collectNumbers() {
    for (size_t i = 0; i < roots.size(); ++i) { // NOLINT(modernize-loop-convert): it grows.
      Operation *op = roots[i].getDefiningOp();
      if (std::optional<double> number = numberOf(roots[i])) {
        use.numbers.push_back(*number);
        continue;
      }
      // Positions in a tensor of all rows do depend on their number.
      bool hasPositions = isa<GatherOp, ScatterOp>(op) && tracer.usesData(op->getOperand(0));
      for (OpOperand &operand : op->getOpOperands())
        if (!hasPositions || operand.getOperandNumber() != 1)
          roots.insert(operand.get());
    }
  }

  GraphOp graph;
  RowTracer tracer;
  RowUse use;
  /// The values whose constants are still to be listed.
  llvm::SetVector<Value> roots;
};

} // namespace

RowUse analyzeRows(GraphOp graph, Value loss) { return LossReader(graph).analyze(loss); }

bool RowUse::computesAlike(const RowUse &other) const {
  return sizes == other.sizes && llvm::equal(numbers, other.numbers, [](double a, double b) {
           return a == b || (std::isnan(a) && std::isnan(b)) || std::abs(a / b - 1) < 1e-6;
         });
}

std::optional<CountedMean> matchCountedMean(GraphOp graph, Value loss) {
  return LossReader(graph).matchCounted(loss);
}

} // namespace neb
