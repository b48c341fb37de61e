#include "passes/analysis/RowTracer.h"

#include <llvm/ADT/TypeSwitch.h>
#include <mlir/IR/Matchers.h>

using namespace mlir;

namespace neb {
namespace {

/// A larger constant is followed op by op, which takes no memory.
constexpr int64_t kLargestEvaluated = 1 << 16;

bool isBinary(Operation *op, BinaryKind kind) {
  auto binary = dyn_cast<BinaryOp>(op);
  return binary && binary.getKind() == kind;
}

/// Whether each element of the result comes from the operands' elements at the same position.
bool keepsOrder(Operation *op) {
  return isa<ReshapeOp, UnaryOp, BinaryOp, CompareOp, SelectOp, ConvertOp, GeluOp, SiluOp,
             DropoutOp>(op);
}

/// Whether `op` is `x < 0 ? x + size : x`, which makes an index count from the start.
bool wrapsIndex(SelectOp op) {
  auto test = op.getCondition().getDefiningOp<CompareOp>();
  return test && test.getPredicate() == Predicate::Lt && test.getLhs() == op.getOnFalse() &&
         matchPattern(test.getRhs(), m_Zero());
}

} // namespace

RowTracer::RowTracer(GraphOp graph) : rows(static_cast<int64_t>(graph.getRows())) {
  for (Operation &op : *graph.getBody()) {
    if (auto input = dyn_cast<InputOp>(op))
      (input.getRole() == InputRole::Batch ? fromKeys : fromData).insert(input);
    for (Value operand : op.getOperands()) {
      if (fromData.contains(operand))
        fromData.insert_range(op.getResults());
      if (fromKeys.contains(operand))
        fromKeys.insert_range(op.getResults());
    }
  }
}

Operation *RowTracer::findMixing(Value value, int64_t stride) {
  size_t proven = goals.size();
  goals.insert({value, stride, Role::Operand});
  for (size_t next = proven; next < goals.size(); ++next) {
    if (follow(goals[next]))
      continue;
    Operation *culprit = std::get<Value>(goals[next]).getDefiningOp();
    while (goals.size() > proven)
      goals.pop_back();
    return culprit;
  }
  return nullptr;
}

std::vector<int64_t> RowTracer::listSizesOfOneRow() const {
  std::vector<int64_t> sizes;
  for (auto [value, stride, role] : goals) {
    // Dropout reshapes its input to suit its keys, which changes no result's distribution.
    if (!usesData(value) || sizeOf(value) == 0 || isa<ReshapeOp, DropoutOp>(value.getDefiningOp()))
      continue;
    Shape shape(shapeOf(value));
    if (std::optional<RowAxis> axis = RowAxis::find(shape, stride, rows))
      shape[axis->index] /= rows;
    llvm::append_range(sizes, shape);
    sizes.push_back(stride);
  }
  return sizes;
}

bool RowTracer::follow(Goal goal) {
  auto [value, stride, role] = goal;
  Operation *op = value.getDefiningOp();
  if (offsets.contains(value))
    role = Role::Operand;
  // Random draws are alike for all rows, whichever key they take.
  if (sizeOf(value) == 0 || (fromKeys.contains(value) && !usesData(value)))
    return true;
  if (isa<InputOp>(op))
    return shapeOf(value).front() == rows && stride == sizeOf(value) / rows;
  if (constants.isConstant(value)) {
    auto constant = dyn_cast<ConstantOp>(op);
    if (role == Role::Position || (constant && constant.getValue().isSplat()))
      return true;
    if (constant || (!isa<BroadcastOp>(op) && sizeOf(value) <= kLargestEvaluated)) {
      const Tensor *known = constants.get(value);
      return known && findGrowth(*known, stride) == 0;
    }
  }
  if (keepsOrder(op)) {
    for (Value operand : op->getOperands().drop_back(isa<DropoutOp>(op) ? 1 : 0))
      goals.insert({operand, stride, role});
    return true;
  }
  std::optional<RowAxis> axis = RowAxis::find(shapeOf(value), stride, rows);
  return axis && followAxis(op, *axis, role);
}

bool RowTracer::followAxis(Operation *op, RowAxis axis, Role role) {
  auto requireAll = [&](ValueRange values) {
    return llvm::all_of(values, [&](Value each) { return require(each, axis, role); });
  };
  auto areShared = [&](ValueRange values) {
    return llvm::none_of(values, [&](Value each) { return usesData(each); });
  };
  OperandRange operands = op->getOperands();
  return llvm::TypeSwitch<Operation *, bool>(op)
      .Case([&](IotaOp iota) { return iota.getAxis() != axis.index; })
      .Case([&](BroadcastOp broadcast) {
        return shapeOf(broadcast.getInput())[axis.index] == 1 ? areShared(operands)
                                                              : requireAll(operands);
      })
      .Case([&](TransposeOp transpose) {
        return require(transpose.getInput(), {transpose.getPermutation()[axis.index], axis.step},
                       role);
      })
      // Along their own axis, the rows may be stacked whole and parted again.
      .Case<SliceOp, PadOp>([&](auto window) {
        return window.getStarts()[axis.index] % (axis.step * rows) == 0 &&
               window.getSteps()[axis.index] == 1 && requireAll(operands);
      })
      .Case<ConcatOp, ReduceOp, ArgmaxOp, CrossEntropyOp>(
          [&](auto) { return requireAll(operands); })
      .Case([&](CumsumOp sum) { return sum.getAxis() != axis.index && requireAll(operands); })
      .Case<SoftmaxOp, LayerNormOp, RmsNormOp>([&](auto) {
        return axis.index + 1 < rankOf(operands[0]) && requireAll(operands.take_front()) &&
               areShared(operands.drop_front());
      })
      .Case(
          [&](RotaryOp rotary) { return axis.index + 1 < rankOf(rotary) && requireAll(operands); })
      .Case([&](AttentionOp attention) {
        bool sharesKeys = shapeOf(attention.getKey())[1] != shapeOf(attention.getQuery())[1];
        return axis.index < (sharesKeys ? 1 : 2) &&
               requireAll(operands.drop_back(attention.getDropoutKeys() ? 1 : 0));
      })
      .Case([&](GatedDeltaOp) { return axis.index < 2 && requireAll(operands); })
      .Case([&](RoutedMatmulOp routed) {
        return axis.index == 0 && areShared(routed.getRhs()) &&
               requireAll({routed.getLhs(), routed.getChoices()});
      })
      .Case([&](MatmulOp matmul) { return followMatmul(matmul, axis); })
      .Case([&](GatherOp gather) { return followGather(gather, axis); })
      .Case([&](ScatterOp scatter) { return followScatter(scatter, axis); })
      .Default(false);
}

bool RowTracer::followMatmul(MatmulOp op, RowAxis axis) {
  Value lhs = op.getLhs(), rhs = op.getRhs();
  int64_t fromEnd = rankOf(op) - axis.index;
  if (fromEnd == 1)
    return !usesData(lhs) && require(rhs, {rankOf(rhs) - 1 - op.getTransposeRhs(), axis.step});
  if (fromEnd == 2)
    return !usesData(rhs) && require(lhs, {axis.index + op.getTransposeLhs(), axis.step});
  return require(lhs, axis) && (rankOf(rhs) == 2 ? !usesData(rhs) : require(rhs, axis));
}

bool RowTracer::followGather(GatherOp op, RowAxis axis) {
  Value input = op.getInput(), indices = op.getIndices();
  int64_t first = op.getAxis(), end = first + rankOf(indices);
  if (axis.index < first || axis.index >= end)
    return !usesData(indices) &&
           require(input, {axis.index - (axis.index < first ? 0 : end - first - 1), axis.step});
  RowAxis inIndices = {axis.index - first, axis.step};
  if (std::optional<int64_t> step = findOwnShare(indices, inIndices, shapeOf(input)[first]))
    return require(input, {first, *step}) && require(indices, inIndices, Role::Position);
  return !usesData(input) && require(indices, inIndices);
}

bool RowTracer::followScatter(ScatterOp op, RowAxis axis) {
  Value indices = op.getIndices();
  int64_t first = op.getAxis();
  if (!require(op.getInput(), axis))
    return false;
  if (axis.index != first)
    return !usesData(indices) &&
           require(op.getUpdates(),
                   {axis.index + (axis.index < first ? 0 : rankOf(indices) - 1), axis.step});
  if (sizeOf(indices) <= 1 || shapeOf(indices)[0] % rows != 0)
    return false;
  RowAxis inIndices = {0, shapeOf(indices)[0] / rows};
  return findOwnShare(indices, inIndices, shapeOf(op)[first]) == axis.step &&
         require(indices, inIndices, Role::Position) &&
         require(op.getUpdates(), {first, inIndices.step});
}

bool RowTracer::require(Value value, RowAxis axis, Role role) {
  if (shapeOf(value)[axis.index] % (axis.step * rows) != 0)
    return false;
  goals.insert({value, axis.strideIn(shapeOf(value)), role});
  return true;
}

std::optional<double> RowTracer::findGrowth(const Tensor &tensor, int64_t stride) const {
  // Equal infinities, as masks have, do not grow.
  auto growthAt = [&](int64_t i) {
    double now = tensor.number(i), before = tensor.number(i - stride);
    return now == before ? 0 : now - before;
  };
  for (int64_t i = stride; i < tensor.size(); ++i)
    if (i / stride % rows != 0 && growthAt(i) != growthAt(stride))
      return std::nullopt;
  return growthAt(stride);
}

// `x[arange(rows), i]` arrives as `flat[arange(rows) * length + i]`. The offset `i` is taken to
// stay within its row: any row can be a batch's last, where a larger one is an index beyond the
// tensor.
std::optional<int64_t> RowTracer::findOwnShare(Value indices, RowAxis axis, int64_t size) {
  std::optional<Tensor> starts = evaluateAtZero(indices, /*mayAdd=*/true);
  int64_t stride = axis.strideIn(shapeOf(indices));
  auto step = static_cast<int64_t>(starts ? findGrowth(*starts, stride).value_or(0) : 0);
  if (step < (usesData(indices) && size == rows ? 2 : 1) || size % (step * rows) != 0)
    return std::nullopt;
  for (auto [i, start] : llvm::enumerate(starts->integers))
    if (start < 0 || start >= size ||
        start / step % rows != static_cast<int64_t>(i) / stride % rows)
      return std::nullopt;
  return step;
}

/// The positions `value`, with zeros for the offsets that are no constants.
std::optional<Tensor> RowTracer::evaluateAtZero(Value value, bool mayAdd) {
  if (const Tensor *known = constants.isConstant(value) ? constants.get(value) : nullptr)
    return *known;
  Operation *op = value.getDefiningOp();
  if (auto select = dyn_cast<SelectOp>(op); select && wrapsIndex(select))
    return evaluateAtZero(select.getOnFalse(), /*mayAdd=*/false);
  bool scales = isBinary(op, BinaryKind::Mul) && constants.isConstant(op->getOperand(1));
  bool moves = isa<ReshapeOp, BroadcastOp, SliceOp, ConcatOp, TransposeOp, ConvertOp>(op) &&
               !isFloat(op->getOperand(0));
  if (!moves && !(mayAdd && (scales || isBinary(op, BinaryKind::Add)))) {
    offsets.insert(value);
    return Tensor(value.getType());
  }
  Tensors operands;
  for (Value operand : op->getOperands()) {
    std::optional<Tensor> known = evaluateAtZero(operand, mayAdd);
    if (!known)
      return std::nullopt;
    operands.push_back(std::move(*known));
  }
  Result<Tensors> results =
      evaluate(op, llvm::to_vector_of<const Tensor *>(llvm::make_pointer_range(operands)));
  return results ? std::optional(std::move(results->front())) : std::nullopt;
}

} // namespace neb
