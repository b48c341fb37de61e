// Finds the causal mask inside an attention's bias, however the model combined it with its padding
// mask. The bias is traced twice, down to the constants that it is computed from: above the
// diagonal, to prove that every score is blocked there, and on and below it, to build a bias that
// holds there. As a rule that one depends on the key alone, so no `[Q, K]` tensor is left.
#include "ir/semantics/Evaluate.h"
#include "passes/simplify/Rules.h"

using namespace mlir;

namespace neb::simplify {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();
constexpr int64_t kMostInspectedElements = int64_t{1} << 26;

/// The one value that a tensor has throughout a triangle of its matrices, if there is one. All
/// blocking scores count as minus infinity.
using Uniform = std::optional<double>;

class TriangleTracer {
public:
  Uniform above(Value value);
  /// A tensor that equals `value` on and below the diagonal.
  Value buildBelow(Value value, OpBuilder &ops);

private:
  /// Whether `value` is a constant whose elements can be looked at.
  bool isKnown(Value value) {
    return !value.getDefiningOp<BroadcastOp>() && sizeOf(value) <= kMostInspectedElements &&
           evaluator.get(value);
  }
  Uniform inspect(Value value, bool isAbove);
  Uniform inferAbove(Operation *op);

  ConstantEvaluator evaluator;
  llvm::DenseMap<Value, Uniform> aboveValues;
  llvm::DenseMap<Value, Value> belowValues;
};

/// Whether each element of the result comes from the same place in its operands' matrices.
bool keepsPlaces(Operation *op) {
  if (auto reshape = dyn_cast<ReshapeOp>(op))
    return rankOf(reshape) >= 2 &&
           shapeOf(reshape).take_back(2) == shapeOf(reshape.getInput()).take_back(2);
  return isElementwise(op) || isa<BroadcastOp>(op);
}

/// Whether `value` can differ between the triangles in a way that a row or a column cannot.
bool spansBothAxes(Value value) { return !llvm::is_contained(shapeOf(value).take_back(2), 1); }

Uniform TriangleTracer::inspect(Value value, bool isAbove) {
  const Tensor &tensor = *evaluator.get(value);
  int64_t queries = tensor.shape().end()[-2], keys = tensor.shape().back();
  Uniform found;
  for (int64_t index = 0; index < tensor.size(); ++index) {
    if ((index % keys > index / keys % queries) != isAbove)
      continue;
    if (found && found != tensor.number(index))
      return std::nullopt;
    found = tensor.number(index);
  }
  return found;
}

Uniform TriangleTracer::inferAbove(Operation *op) {
  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value each) { return above(each); });
  auto any = [&](double number) { return llvm::is_contained(operands, number); };
  if (isa<BroadcastOp, ReshapeOp>(op))
    return operands[0];
  if (isa<SelectOp>(op) && operands[0])
    return operands[*operands[0] != 0 ? 1 : 2];
  if (isa<SelectOp>(op))
    return operands[1] == operands[2] ? operands[1] : std::nullopt;

  Value result = op->getResult(0);
  bool isBool = elementTypeOf(result).isInteger(1);
  if (matchBinary(result, BinaryKind::Add) && any(kMinusInfinity))
    return kMinusInfinity;
  if ((matchBinary(result, BinaryKind::And) || matchBinary(result, BinaryKind::Mul)) && any(0))
    return 0;
  if (matchBinary(result, BinaryKind::Or) && isBool && any(1))
    return 1;
  if (matchBinary(result, BinaryKind::Max) && llvm::count(operands, kMinusInfinity) == 2)
    return kMinusInfinity;
  if (any(kMinusInfinity) && matchBinary(result, BinaryKind::Mul))
    return operands[0] >= 1 || operands[1] >= 1 ? Uniform(kMinusInfinity) : std::nullopt;
  if (any(kMinusInfinity) || llvm::is_contained(operands, std::nullopt))
    return std::nullopt;

  // All operands are known, so one element stands for the triangle.
  OpBuilder detached(op->getContext());
  Builder b(detached, op->getLoc());
  OwningOpRef<Operation *> scalar = cloneWith(b, op, op->getOperands(), {}).getDefiningOp();
  Tensors scalars;
  for (auto [operand, number] : llvm::zip(op->getOperands(), operands)) {
    Tensor &tensor = scalars.emplace_back(typeOf(operand).clone(ArrayRef<int64_t>()));
    if (isFloat(operand))
      tensor.reals.front() = *number;
    else
      tensor.integers.front() = static_cast<int64_t>(std::clamp(*number, -0x1p62, 0x1p62));
  }
  auto values =
      evaluate(scalar.get(), llvm::to_vector(llvm::make_pointer_range(std::as_const(scalars))));
  return values ? Uniform(values->front().number(0)) : std::nullopt;
}

Uniform TriangleTracer::above(Value value) {
  if (auto found = aboveValues.find(value); found != aboveValues.end())
    return found->second;
  Uniform result = matchSplat(value);
  if (!result && spansBothAxes(value)) {
    if (isKnown(value))
      result = inspect(value, /*isAbove=*/true);
    else if (keepsPlaces(value.getDefiningOp()))
      result = inferAbove(value.getDefiningOp());
  }
  if (result && isFloat(value) && *result <= kBlockedScore)
    result = kMinusInfinity;
  return aboveValues[value] = result;
}

Value TriangleTracer::buildBelow(Value value, OpBuilder &ops) {
  if (Value found = belowValues.lookup(value))
    return found;
  Operation *op = value.getDefiningOp();
  Builder b(ops, op->getLoc());
  Value result = value;
  if (matchSplat(value) || !spansBothAxes(value))
    return value;
  if (Uniform number = isKnown(value) ? inspect(value, /*isAbove=*/false) : std::nullopt) {
    result = b.splatLike(value, *number);
  } else if (keepsPlaces(op)) {
    auto operands =
        llvm::map_to_vector(op->getOperands(), [&](Value each) { return buildBelow(each, ops); });
    result = cloneWith(b, op, operands, shapeOf(value));
  }
  return belowValues[value] = result;
}

} // namespace

bool findCausalAttention(GraphOp graph) {
  TriangleTracer tracer;
  bool found = false;
  for (AttentionOp attention : graph.getOps<AttentionOp>()) {
    Value bias = attention.getBias();
    if (!bias || attention.getCausal() || !spansBothAxes(bias) ||
        tracer.above(bias) != kMinusInfinity)
      continue;
    OpBuilder ops(attention);
    attention.getBiasMutable().assign(tracer.buildBelow(bias, ops));
    attention.setCausal(true);
    found = true;
  }
  return found;
}

} // namespace neb::simplify
