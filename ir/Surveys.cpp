#include "ir/Surveys.h"

#include "ir/Verify.h"
#include "support/TensorNames.h"

using namespace mlir;

namespace neb {
namespace {

constexpr int64_t kRowCountTable = -1, kSumTable = -2;

Value create(Builder &b, GraphOp graph, Value input, Value factor, int64_t table) {
  auto rows = findOp<RowsOp>(graph.getParentOp());
  Shape shape(shapeOf(input));
  shape[0] = rows ? rows.getWhole() : shape[0];
  return b.create<WholeBatchOp>(typeOf(input).clone(shape), input,
                                getBatchInput(graph, kRowPlacesInput), factor, table,
                                rows ? rows.getFirst() : 0);
}

Value sumOverBatch(Builder &b, GraphOp graph, Value ofRows, int64_t table) {
  return b.sumTo(create(b, graph, ofRows, b.splat({}, elementTypeOf(ofRows), 0), table), {});
}

LogicalResult verifyRows(Operation *op) {
  Value input = op->getOperand(0);
  if (failed(verifyAxis(op, input, 0)))
    return failure();
  return verifyShape(op, "the rows' indices", op->getOperand(1), shapeOf(input)[0]);
}

} // namespace

Value buildBatchFactor(Builder &b, GraphOp graph) {
  Value weights = getBatchInput(graph, kRowWeightsInput);
  return b.div(sumOverBatch(b, graph, weights, kRowCountTable), b.sumTo(weights, {}));
}

Value buildWholeBatch(Builder &b, GraphOp graph, Value input, int64_t table) {
  return create(b, graph, input, buildBatchFactor(b, graph), table);
}

Value buildBatchSum(Builder &b, GraphOp graph, Value scalar) {
  Value weights = getBatchInput(graph, kRowWeightsInput);
  return sumOverBatch(b, graph, b.mul(weights, b.div(scalar, b.sumTo(weights, {}))), kSumTable);
}

Value buildAtStart(Builder &b, GraphOp graph, Value input, int64_t table) {
  return b.create<AtStartOp>(input, getBatchInput(graph, kRowNumbersInput), table);
}

bool looksBeyondRows(GraphOp graph) {
  return llvm::any_of(*graph.getBody(), llvm::IsaPred<WholeBatchOp, AtStartOp>);
}

Value buildWithoutFillers(Builder &b, Value rows, Value indices) {
  Shape perRow(rankOf(rows), 1);
  perRow[0] = sizeOf(indices);
  return b.select(b.reshape(b.compare(Predicate::Ge, indices, 0), perRow), rows, 0);
}

LogicalResult WholeBatchOp::verify() {
  if (failed(verifyRows(*this)) || failed(verifyShape(*this, "factor", getFactor(), {})))
    return failure();
  if (rankOf(*this) == 0 || shapeOf(*this).drop_front() != shapeOf(getInput()).drop_front())
    return emitOpError() << "may change only the number of rows";
  return success();
}

LogicalResult AtStartOp::verify() { return verifyRows(*this); }

} // namespace neb
