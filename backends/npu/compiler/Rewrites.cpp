#include "backends/npu/compiler/Rewrites.h"

#include "backends/npu/Target.h"
#include "ir/Builder.h"

#include <cmath>

using namespace mlir;

namespace neb::npu {
namespace {

/// Replaces `value` by what `build` makes of it, right after its definition.
void wrap(Value value, function_ref<Value(Builder &)> build) {
  auto uses = llvm::to_vector(llvm::make_pointer_range(value.getUses()));
  OpBuilder ops(value.getContext());
  ops.setInsertionPointAfterValue(value);
  Builder b(ops, value.getLoc());
  Value wrapped = build(b);
  for (OpOperand *use : uses)
    use->set(wrapped);
}

/// The left operand, if `value` is `kind` of it and the constant `number`.
Value matchWithNumber(Value value, BinaryKind kind, double &number) {
  auto op = value ? value.getDefiningOp<BinaryOp>() : nullptr;
  APFloat constant(0.0);
  if (!op || op.getKind() != kind || !matchPattern(op.getRhs(), m_ConstantFloat(&constant)))
    return {};
  number = constant.convertToDouble();
  return op.getLhs();
}

/// A norm's factor is `rsqrt(mean(x * x) + epsilon)`. The squares leave fp16's range once `x`
/// passes 256 or falls under 0.008, so each row is first divided by its largest value.
void rescaleNorm(UnaryOp rsqrt) {
  double epsilon = 0, count = 0;
  Value mean = matchWithNumber(rsqrt.getInput(), BinaryKind::Add, epsilon);
  Value total = matchWithNumber(mean, BinaryKind::Div, count);
  auto sum = total ? total.getDefiningOp<ReduceOp>() : nullptr;
  auto square = sum ? sum.getInput().getDefiningOp<BinaryOp>() : nullptr;
  if (!square || sum.getKind() != ReduceKind::Sum || square.getKind() != BinaryKind::Mul ||
      square.getLhs() != square.getRhs() || epsilon <= 0)
    return;
  wrap(rsqrt, [&](Builder &b) {
    Value x = square.getLhs();
    double least = std::sqrt(epsilon);
    Value unit = b.add(b.reduce(ReduceKind::Max, b.unary(UnaryKind::Abs, x), sum.getAxes()), least);
    Value scaled = b.div(x, unit), margin = b.div(least, unit);
    Value variance = b.div(b.sum(b.mul(scaled, scaled), sum.getAxes()), count);
    return b.div(b.unary(UnaryKind::Rsqrt, b.add(variance, b.mul(margin, margin))), unit);
  });
}

/// OpenVINO drops a conversion to fp16 and back, so this rounds by arithmetic.
Value roundToFp16(Builder &b, Value x) {
  constexpr double kLeastNormal = 0x1p-14, kLeastStep = 0x1p-24;
  // Veltkamp's splitting drops the last 13 bits.
  Value spread = b.mul(x, 0x1p13 + 1), size = b.unary(UnaryKind::Abs, x);
  Value normal = b.sub(spread, b.sub(spread, x));
  Value subnormal = b.mul(b.unary(UnaryKind::Round, b.mul(x, 1 / kLeastStep)), kLeastStep);
  Value saturated = b.select(b.compare(Predicate::Lt, size, HUGE_VAL),
                             b.mul(b.unary(UnaryKind::Sign, x), kLargestFp16), x);
  return b.select(b.compare(Predicate::Lt, size, kLargestFp16),
                  b.select(b.compare(Predicate::Lt, size, kLeastNormal), subnormal, normal),
                  saturated);
}

void roundToFp16(ConstantOp op) {
  Type real = elementTypeOf(op);
  DenseElementsAttr rounded = op.getValue().mapValues(real, [](APFloat value) {
    if (value.isFinite())
      value = APFloat(std::clamp<float>(value.convertToFloat(), -kLargestFp16, kLargestFp16));
    bool losesInfo = false;
    for (const llvm::fltSemantics *format : {&APFloat::IEEEhalf(), &APFloat::IEEEsingle()})
      value.convert(*format, APFloat::rmNearestTiesToEven, &losesInfo);
    return value.bitcastToAPInt();
  });
  op.setValueAttr(cast<DenseIntOrFPElementsAttr>(rounded));
}

bool isExact(Operation *op) {
  if (auto unary = dyn_cast<UnaryOp>(op))
    return unary.getKind() == UnaryKind::Abs || unary.getKind() == UnaryKind::Neg;
  // A graph converts only flags.
  return isa<ReshapeOp, TransposeOp, BroadcastOp, SliceOp, PadOp, ConcatOp, SelectOp, ConvertOp>(
      op);
}

} // namespace

void prepareGraph(StageOp stage) {
  for (UnaryOp op : llvm::to_vector(stage.getOps<UnaryOp>())) {
    if (op.getKind() == UnaryKind::Rsqrt)
      rescaleNorm(op);
    // OpenVINO's exp turns NaN into infinity.
    if (op.getKind() == UnaryKind::Exp)
      wrap(op, [&](Builder &b) {
        Value x = op.getInput();
        return b.select(b.compare(Predicate::Eq, x, x), op, x);
      });
  }
}

void emulateFp16(StageOp stage) {
  auto inexact = llvm::to_vector_of<Value>(stage.getBody()->getArguments());
  for (Operation &op : stage.getBody()->without_terminator()) {
    if (auto constant = dyn_cast<ConstantOp>(op); constant && isFloat(constant))
      roundToFp16(constant);
    else if (!isExact(&op))
      inexact.push_back(op.getResult(0));
  }
  for (Value value : inexact)
    if (isFloat(value))
      wrap(value, [&](Builder &b) { return roundToFp16(b, value); });
}

} // namespace neb::npu
