#include "passes/analysis/Padding.h"

#include "ir/RowAxes.h"
#include "passes/Placement.h"
#include "passes/analysis/MaskProbe.h"

#include <llvm/ADT/TypeSwitch.h>

using namespace mlir;

namespace neb {
namespace {

/// Trying a larger mask would take more of the compiler's memory than it is worth.
constexpr int64_t kLargestProbe = 1 << 22;

/// Follows an activation's padding forward, until the mask or the loss has stopped all of it.
class PaddingTracer {
public:
  PaddingTracer(Value mask, const Provenance &provenance)
      : provenance(provenance), probe(mask), length(shapeOf(mask).back()) {}

  bool isHarmless(Value activation) {
    strides[activation] = shapeOf(activation).back();
    for (Operation *op = activation.getDefiningOp(); op; op = op->getNextNode())
      for (OpOperand &operand : op->getOpOperands())
        if (strides.contains(operand.get()) && placeOf(op).phase == Phase::Forward &&
            !follow(operand))
          return false;
    // A decoder may happen to be as long as its encoder's mask, and has other padding.
    return isBarredAsKey || !reachesLabels;
  }

  bool dependsOnLabels() const { return reachesLabels; }

private:
  /// Whether the op keeps padding to itself. If it passes it on, that is noted.
  bool follow(OpOperand &operand) {
    Operation *op = operand.getOwner();
    int64_t stride = strides[operand.get()];
    if (isa<ReshapeOp>(op))
      return mark(op, stride);
    ArrayRef<int64_t> shape = shapeOf(operand.get());
    auto axes = llvm::seq<int64_t>(shape.size());
    auto found = llvm::find_if(axes, [&](int64_t axis) {
      return strideOf(shape, axis) == stride && shape[axis] % length == 0;
    });
    if (found == axes.end())
      return false;
    int64_t axis = *found;
    unsigned index = operand.getOperandNumber();
    bool isTokenwise = index == 0 && axis + 1 < std::ssize(shape);
    auto passOn = [&] { return markAxis(op, axis); };

    return llvm::TypeSwitch<Operation *, bool>(op)
        .Case<TransferOp, ConvertOp, BroadcastOp, CompareOp, GeluOp, SiluOp, DropoutOp>(
            [&](auto) { return passOn(); })
        .Case<SoftmaxOp, LayerNormOp, RmsNormOp, RotaryOp>(
            [&](auto) { return isTokenwise && passOn(); })
        .Case([&](MatmulOp matmul) { return isTokenwise && !matmul.getTransposeLhs() && passOn(); })
        .Case([&](UnaryOp unary) { return isFiniteAtZero(unary.getKind()) && passOn(); })
        .Case([&](BinaryOp binary) {
          BinaryKind kind = binary.getKind();
          if (kind == BinaryKind::Mul && isAtPadding(op->getOperand(1 - index), axis, false))
            return true;
          return kind != BinaryKind::Pow && kind != BinaryKind::Rem &&
                 (kind != BinaryKind::Div || index == 0) && passOn();
        })
        .Case([&](SelectOp select) {
          return (index != 0 && isAtPadding(select.getCondition(), axis, index == 2)) || passOn();
        })
        .Case([&](TransposeOp transpose) {
          ArrayRef<int64_t> order = transpose.getPermutation();
          return markAxis(op, llvm::find(order, axis) - order.begin());
        })
        .Case([&](ConcatOp concat) { return concat.getAxis() != axis && passOn(); })
        .Case([&](SliceOp slice) {
          if (shapeOf(slice)[axis] == shape[axis])
            return passOn();
          return shapeOf(slice)[axis] == 1 && slice.getStarts()[axis] == 0;
        })
        .Case([&](AttentionOp attention) {
          return axis == 2 && (index == 0 ? passOn() : index <= 2 && barsPadding(attention));
        })
        .Case([&](CrossEntropyOp) {
          reachesLabels = true;
          return isTokenwise;
        })
        .Case([&](GatherOp gather) {
          reachesLabels = true;
          return isTokenwise && gather.getAxis() == axis && takesLabelled(gather);
        })
        .Default(false);
  }

  /// Whether it serves a head that `neb-chunk-logits` has left to see only positions with labels.
  static bool takesLabelled(Operation *op) {
    if (isa<MatmulOp>(op))
      return op->hasAttr(kZeroTailAttr);
    return isa<GatherOp, SelectOp, SliceOp, ConvertOp>(op) &&
           llvm::all_of(op->getUsers(), [](Operation *user) {
             return placeOf(user).phase != Phase::Forward || takesLabelled(user);
           });
  }

  /// A NaN would get past a weight of zero.
  static bool isFiniteAtZero(UnaryKind kind) {
    return kind != UnaryKind::Log && kind != UnaryKind::Sqrt && kind != UnaryKind::Rsqrt;
  }

  bool mark(Operation *op, int64_t stride) {
    return strides.try_emplace(op->getResult(0), stride).first->second == stride;
  }

  bool markAxis(Operation *op, int64_t axis) {
    return mark(op, strideOf(shapeOf(op->getResult(0)), axis));
  }

  /// Whether `holds` for each element of `value` that lies in padding along `axis`.
  bool allAtPadding(Value value, int64_t axis, function_ref<bool(double)> holds) {
    while (isa<BroadcastOp, TransferOp>(value.getDefiningOp()))
      value = value.getDefiningOp()->getOperand(0);
    if (provenance[value].data || shapeOf(value)[axis] != length || sizeOf(value) > kLargestProbe)
      return false;
    const Tensor &tried = probe.get(value);
    int64_t stride = strideOf(tried.shape(), axis);
    return llvm::all_of(llvm::seq(tried.size()), [&](int64_t i) {
      return i / stride % length == 0 || holds(tried.number(i));
    });
  }

  /// Whether `flags` follows from the masks alone, and is `truth` wherever there is padding.
  bool isAtPadding(Value flags, int64_t axis, bool truth) {
    return !provenance[flags].learned && followsFromInputs(flags) &&
           allAtPadding(flags, axis, [&](double flag) { return (flag != 0) == truth; });
  }

  /// A buffer is zeros to the probe, whatever it holds; so what is tried must have none.
  static bool followsFromInputs(Value value) {
    llvm::SetVector<Operation *> sources;
    sources.insert(value.getDefiningOp());
    for (size_t i = 0; i < sources.size(); ++i)
      for (Value operand : sources[i]->getOperands())
        sources.insert(operand.getDefiningOp());
    return llvm::any_of(sources, llvm::IsaPred<InputOp>) &&
           llvm::none_of(sources, llvm::IsaPred<ReadOp, MatmulOp>);
  }

  bool barsPadding(AttentionOp attention) {
    Value bias = attention.getBias();
    if (!bias || (!barring.contains(bias) && !allAtPadding(bias, 3, MaskProbe::isBarred)))
      return false;
    barring.insert(bias);
    isBarredAsKey = true;
    return true;
  }

  const Provenance &provenance;
  MaskProbe probe;
  int64_t length;
  /// For each value that holds padding, how many elements lie between one position and the next.
  DenseMap<Value, int64_t> strides;
  DenseSet<Value> barring;
  bool isBarredAsKey = false, reachesLabels = false;
};

/// The input that gives each position of `mask` its class, or null if the loss is of another kind.
Value findLabels(GraphOp graph, InputOp mask) {
  auto loss = findOp<LossOp>(graph.getParentOp());
  InputOp labels = loss ? graph.findInput(loss.getLabels()) : InputOp();
  bool fits = labels && loss.getKind() == LossKind::CrossEntropy &&
              shapeOf(labels) == shapeOf(mask) && labels.getPaired() == mask.getPaired();
  return fits ? labels : Value();
}

} // namespace

bool mayMask(InputOp input, Value activation) {
  return input.getRole() == InputRole::Mask && shapeOf(input) == shapeOf(activation).drop_back() &&
         placeOf(input.getResult()).segment <= placeOf(activation).segment;
}

Padding findPadding(Value activation, const Provenance &provenance) {
  if (rankOf(activation) != 3 || shapeOf(activation)[1] < 2)
    return {};
  auto graph = cast<GraphOp>(activation.getParentBlock()->getParentOp());
  for (InputOp mask : graph.getOps<InputOp>()) {
    if (!mayMask(mask, activation))
      continue;
    PaddingTracer tracer(mask, provenance);
    if (!tracer.isHarmless(activation))
      continue;
    if (!tracer.dependsOnLabels())
      return {mask};
    if (Value labels = findLabels(graph, mask))
      return {mask, labels};
  }
  return {};
}

} // namespace neb
