// A block's elements differ by orders of magnitude, so a byte holds the square root of an element's
// share of the block's largest. The second moment is stored by its root, which the update divides
// by:
//
//   m = sign(c) (c / 127)^2 scale          c in [-127, 127]
//   v = (((c + 128) / 255)^2 scale)^2      c in [-127, 127], so that v is never rounded to zero
#include "passes/training/Moments.h"

#include <cfloat>

using namespace mlir;

namespace neb {
namespace {

constexpr int64_t kLeastElements = 4096;

/// The second moment moves by a thousandth in a step, far less than a code, and the nearest code
/// would never change. So this rounds up as often as the fraction says. The fraction's own low bits
/// serve as the random number, which needs no key and is the same however replicas share the work.
Value roundFairly(Builder &b, Value steps) {
  Value stirred = b.mul(steps, 256);
  return b.unary(UnaryKind::Floor,
                 b.add(steps, b.sub(stirred, b.unary(UnaryKind::Floor, stirred))));
}

} // namespace

bool Moment::suitsBytes(VariableOp weight) {
  int64_t elements = weight.getTensorType().getNumElements();
  return weight.getTensorType().getRank() > 1 && elements >= kLeastElements &&
         elements % kMomentBlock == 0;
}

Moment::Moment(Builder &b, SymbolTable &symbols, VariableOp weight, StringRef name, Form form)
    : b(b), form(form) {
  OpBuilder apart(weight.getContext());
  auto declare = [&](const Twine &suffix, Type type) {
    auto state = VariableOp::create(apart, weight.getLoc(), VariableKind::State,
                                    (weight.getName() + "." + suffix).str(), type,
                                    weight.getDeviceAttr(), weight.getNameAttr());
    state.setScope(weight.getScope());
    state.setSharding(Sharding::Sliced);
    symbols.insert(state, std::next(Block::iterator(weight)));
    return state;
  };
  RankedTensorType type = weight.getTensorType();
  values = declare(name, form == Form::Exact ? type : type.clone(apart.getI8Type()));
  if (form == Form::Exact)
    return;
  scales = declare(name + ".scale", type.clone({type.getNumElements() / kMomentBlock, 1}));
  scales.setPerBlock(true);
}

Value Moment::advance(double decay, Value term) {
  Value advanced = b.add(b.mul(read(shapeOf(term)), decay), term);
  write(advanced);
  return advanced;
}

Value Moment::read(ArrayRef<int64_t> shape) {
  if (form == Form::Exact)
    return b.read(values);
  Value codes = b.convert(b.reshape(b.read(values), shape), b.ops.getF32Type());
  bool isSigned = form == Form::SignedBytes;
  Value root = isSigned ? b.mul(codes, 1.0 / 127) : b.mul(b.add(codes, 128), 1.0 / 255);
  Value share = b.mul(root, b.unary(UnaryKind::Abs, root));
  Value value = b.mul(share, b.read(scales));
  return isSigned ? value : b.mul(value, value);
}

void Moment::write(Value value) {
  if (form == Form::Exact) {
    b.create<WriteOp>(value, values.getName());
    return;
  }
  bool isSigned = form == Form::SignedBytes;
  Value size = b.unary(isSigned ? UnaryKind::Abs : UnaryKind::Sqrt, value);
  Value scale = b.reduce(ReduceKind::Max, size, -1);
  double top = isSigned ? 127 : 255;
  Value root = b.unary(UnaryKind::Sqrt, b.mul(size, b.div(1, b.max(scale, FLT_MIN))));
  Value codes = b.min(roundFairly(b, b.mul(root, top)), top);
  codes = isSigned ? b.mul(codes, b.unary(UnaryKind::Sign, value)) : b.sub(b.max(codes, 1), 128);
  b.create<WriteOp>(
      b.reshape(b.convert(codes, b.ops.getI8Type()), values.getTensorType().getShape()),
      values.getName());
  b.create<WriteOp>(scale, scales.getName());
}

} // namespace neb
