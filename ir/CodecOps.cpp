#include "ir/Verify.h"

using namespace mlir;

namespace neb {
namespace {

LogicalResult verifyBlocks(Operation *op, Value values, Value codes, Value scales) {
  if (failed(verifyAxis(op, values, 0)) || failed(verifyAxis(op, codes, rankOf(values))))
    return failure();
  int64_t size = std::max<int64_t>(shapeOf(codes).back(), 1);
  Shape shape(shapeOf(values));
  shape.back() = llvm::divideCeil(shape.back(), size);
  shape.push_back(size);
  if (failed(verifyShape(op, "codes", codes, shape)))
    return failure();
  shape.back() = 1;
  return verifyShape(op, "scales", scales, shape);
}

} // namespace

LogicalResult QuantizeOp::verify() {
  return verifyBlocks(*this, getInput(), getCodes(), getScales());
}

LogicalResult DequantizeOp::verify() {
  return verifyBlocks(*this, getResult(), getCodes(), getScales());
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
