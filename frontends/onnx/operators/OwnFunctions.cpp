// The functions of the domain `nebula`. A file defines each by standard operators, so that other
// programs can run it. Here its name says more than that definition could.
#include "frontends/onnx/operators/Common.h"
#include "ir/Surveys.h"

namespace neb::onnx_import {
namespace {

Result<Outputs> importGatedDelta(Node &node, Builder &b) {
  for (Value input : node.inputs())
    NEB_TRY(checkRank(input, 4, 4));
  Sizes query = shapeOf(node.input(0));
  Shape each = reduceShape(query, 3);
  if (shapeOf(node.input(1)) != query || shapeOf(node.input(2)).drop_back() != query.drop_back() ||
      shapeOf(node.input(3)) != Sizes(each) || shapeOf(node.input(4)) != Sizes(each) ||
      product(query) == 0)
    return badInput("its other inputs do not fit queries of shape {}", formatShape(query));
  return b.create<GatedDeltaOp>(node.input(0), node.input(1), node.input(2), node.input(3),
                                node.input(4));
}

template <Value (*Build)(Builder &, GraphOp, Value, int64_t)>
Result<Outputs> importSurveyed(Node &node, Builder &b) {
  auto graph = llvm::cast<GraphOp>(b.ops.getBlock()->getParentOp());
  Value input = node.input(0);
  if (rankOf(input) == 0 || shapeOf(input)[0] != static_cast<int64_t>(graph.getRows()) ||
      !elementTypeOf(input).isF32())
    return badInput("its input must be floats whose first axis is the batch");
  return Build(b, graph, input, node.index());
}

constexpr Operator kFunctions[] = {
    {"AtStart", 1, "f", importSurveyed<buildAtStart>},
    {"GatedDelta", 1, "FFFFF", importGatedDelta},
    {kWholeBatchFunction, 1, "f", importSurveyed<buildWholeBatch>},
};

} // namespace

const Operator *findOwnFunction(llvm::StringRef domain, llvm::StringRef name) {
  const Operator *found = std::ranges::find(kFunctions, name, &Operator::name);
  return domain == "nebula" && found != std::end(kFunctions) ? found : nullptr;
}

} // namespace neb::onnx_import
