#include "ir/Verify.h"
#include "support/Packed.h"

using namespace mlir;

namespace neb {
namespace {

/// `shapeOf(like)` with another last axis.
Shape withWidth(Value like, int64_t width) {
  Shape shape(shapeOf(like));
  shape.back() = width;
  return shape;
}

LogicalResult verifyBlocks(Operation *op, Value values, Value codes, Value scales, Value keys) {
  return success(succeeded(verifyAxis(op, values, 0)) &&
                 succeeded(verifyShape(op, "codes", codes, shapeOf(values))) &&
                 succeeded(verifyShape(op, "scales", scales, withWidth(values, 1))) &&
                 (!keys || succeeded(verifyShape(op, "keys", keys, {shapeOf(values)[0]}))));
}

LogicalResult verifySparse(Operation *op, Value dense, Value values, Value kept) {
  if (failed(verifyAxis(op, dense, 0)) || failed(verifyAxis(op, values, 0)))
    return failure();
  int64_t count = shapeOf(values).back();
  if (count < 1 || count > shapeOf(dense).back())
    return op->emitOpError() << "cannot keep " << count << " values of "
                             << formatShape(shapeOf(dense));
  return success(succeeded(verifyShape(op, "values", values, withWidth(dense, count))) &&
                 succeeded(verifyShape(op, "kept", kept, shapeOf(dense))));
}

} // namespace

LogicalResult RotateOp::verify() {
  if (rankOf(getInput()) == 0 || !llvm::isPowerOf2_64(shapeOf(getInput()).back()))
    return emitOpError() << "needs a last axis whose size is a power of two";
  return success();
}

LogicalResult QuantizeOp::verify() {
  if (failed(verifyShape(*this, "step", getStep(), {})))
    return failure();
  return verifyBlocks(*this, getInput(), getCodes(), getScales(), getKeys());
}

LogicalResult DequantizeOp::verify() {
  return verifyBlocks(*this, getResult(), getCodes(), getScales(), getKeys());
}

LogicalResult UnpackOp::verify() {
  if (getBits() != 4 && getBits() != 8)
    return emitOpError() << "needs 4 or 8 bits";
  if (rankOf(getResult()) == 0 || shapeOf(getResult()).back() % kBlockValues != 0)
    return emitOpError() << "must give whole blocks of " << kBlockValues << " values";
  int64_t bytes = packedBytes(shapeOf(getResult()).back(), int(getBits()));
  return verifyShape(*this, "the input", getInput(), withWidth(getResult(), bytes));
}

LogicalResult TopKOp::verify() { return verifySparse(*this, getInput(), getValues(), getKept()); }

LogicalResult SpreadOp::verify() {
  return verifySparse(*this, getResult(), getValues(), getKept());
}

LogicalResult SvdOp::verify() {
  if (rankOf(getInput()) != 3 || rankOf(getValues()) != 2)
    return emitOpError() << "needs an input of rank 3 and values of rank 2";
  ArrayRef<int64_t> shape = shapeOf(getInput());
  int64_t rank = shapeOf(getValues())[1];
  if (rank < 1 || rank > std::min(shape[1], shape[2]))
    return emitOpError() << "cannot keep " << rank << " singular values of " << formatShape(shape);
  return success(succeeded(verifyShape(*this, "left", getLeft(), {shape[0], shape[1], rank})) &&
                 succeeded(verifyShape(*this, "values", getValues(), {shape[0], rank})) &&
                 succeeded(verifyShape(*this, "right", getRight(), {shape[0], rank, shape[2]})));
}

} // namespace neb
