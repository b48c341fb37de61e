// Matrix products and Einstein sums.
#include "frontends/onnx/operators/Common.h"
#include "frontends/onnx/operators/Einsum.h"

namespace neb::onnx_import {
namespace {

/// NumPy's rules: a vector serves as one row or one column, and that axis is then dropped.
Result<Value> multiply(Builder &b, Value lhs, Value rhs, bool transposeLhs, bool transposeRhs) {
  NEB_TRY(checkRank(lhs, 1));
  NEB_TRY(checkRank(rhs, 1));
  bool isRow = rankOf(lhs) == 1, isColumn = rankOf(rhs) == 1;
  NEB_ASSIGN(Value result, batchedMatmul(b, isRow ? b.unsqueeze(lhs, 0) : lhs,
                                         isColumn ? b.unsqueeze(rhs, 1) : rhs,
                                         transposeLhs && !isRow, transposeRhs));
  Shape shape(shapeOf(result));
  if (isRow)
    shape.erase(shape.end() - 2);
  if (isColumn)
    shape.pop_back();
  return b.reshape(result, shape);
}

Result<Outputs> importMatMul(Node &node, Builder &b) {
  return multiply(b, node.input(0), node.input(1), false, false);
}

Result<Outputs> importGemm(Node &node, Builder &b) {
  NEB_TRY(checkRank(node.input(1), 2, 2));
  NEB_ASSIGN(Value result,
             multiply(b, node.input(0), node.input(1), node.flag("transA"), node.flag("transB")));
  auto scale = [&](Value value, double factor) {
    return factor == 1 ? value : b.mul(value, factor);
  };
  result = scale(result, node.floatAttribute("alpha").value_or(1));
  double beta = node.floatAttribute("beta").value_or(1);
  if (!node.input(2) || beta == 0)
    return result;
  NEB_TRY(checkBroadcastsTo(node.input(2), shapeOf(result)));
  return b.add(result, scale(node.input(2), beta));
}

Result<Outputs> importEinsum(Node &node, Builder &b) {
  return einsum(b, node.stringAttribute("equation").value_or(""), node.inputs());
}

constexpr Operator kOperators[] = {
    {"Einsum", 12, "N*", importEinsum},
    {"Gemm", 7, "FF?F", importGemm, "Floats only"},
    {"MatMul", 1, "FF", importMatMul, "Floats only"},
};

} // namespace

Result<Value> batchedMatmul(Builder &b, Value lhs, Value rhs, bool transposeLhs,
                            bool transposeRhs) {
  Sizes left = shapeOf(lhs), right = shapeOf(rhs);
  std::optional<Shape> batch = broadcastShapes(left.drop_back(2), right.drop_back(2));
  std::optional<Shape> matrix =
      matmulShape(left.take_back(2), right.take_back(2), transposeLhs, transposeRhs);
  if (!batch || !matrix)
    return badInput("cannot multiply {} by {}", formatShape(left), formatShape(right));
  auto batched = [&](Sizes shape) {
    return llvm::to_vector<4>(llvm::concat<const int64_t>(*batch, shape.take_back(2)));
  };
  for (Sizes shape : {left, right, Sizes(*matrix)})
    NEB_TRY(checkShape(batched(shape)));
  lhs = b.broadcast(lhs, batched(left));
  return b.matmul(lhs, right.size() == 2 ? rhs : b.broadcast(rhs, batched(right)), transposeLhs,
                  transposeRhs);
}

llvm::ArrayRef<Operator> productOperators() { return kOperators; }

} // namespace neb::onnx_import
