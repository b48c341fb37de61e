// Operators that read a shape, or give the same elements another one.
#include "frontends/onnx/operators/Common.h"

namespace neb::onnx_import {
namespace {

Result<Outputs> importIdentity(Node &node, Builder &b) { return node.input(0); }

Result<Outputs> importShape(Node &node, Builder &b) {
  int64_t rank = rankOf(node.input(0));
  auto clamp = [&](int64_t axis) {
    return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  int64_t start = clamp(node.intAttribute("start").value_or(0));
  int64_t end = std::max(start, clamp(node.intAttribute("end").value_or(rank)));
  return integerConstant(b, shapeOf(node.input(0)).slice(start, end - start));
}

Result<Outputs> importSize(Node &node, Builder &b) {
  return b.reshape(integerConstant(b, sizeOf(node.input(0))), {});
}

Result<Outputs> importReshape(Node &node, Builder &b) {
  Value input = node.input(0);
  NEB_ASSIGN(const Shape stated, node.integers(1));
  Shape shape = stated;
  if (!node.flag("allowzero"))
    for (auto [size, original] : llvm::zip(shape, shapeOf(input)))
      size = size == 0 ? original : size;
  int64_t *inferred = llvm::find(shape, -1);
  if (inferred != shape.end())
    *inferred = 1;
  NEB_TRY(checkShape(shape));
  if (inferred != shape.end() && product(shape) > 0)
    *inferred = sizeOf(input) / product(shape);
  if (product(shape) != sizeOf(input))
    return badInput("cannot reshape {} to {}; if the export fixed a dynamic axis here, export "
                    "again with that axis dynamic, or give the input that fixed size",
                    formatShape(shapeOf(input)), formatShape(stated));
  return b.reshape(input, shape);
}

Result<Outputs> importFlatten(Node &node, Builder &b) {
  Sizes shape = shapeOf(node.input(0));
  int64_t axis = node.intAttribute("axis").value_or(1);
  if (axis != std::ssize(shape)) {
    NEB_ASSIGN(axis, resolveAxis(axis, shape.size()));
  }
  return b.reshape(node.input(0),
                   {product(shape.take_front(axis)), product(shape.drop_front(axis))});
}

Result<Outputs> importSqueeze(Node &node, Builder &b) {
  Value input = node.input(0);
  NEB_ASSIGN(std::optional<Shape> stated, node.listAttributeOrInput("axes", 1));
  NEB_ASSIGN(Shape axes, resolveAxes(stated.value_or(Shape()), rankOf(input)));
  Shape shape;
  for (auto [axis, size] : llvm::enumerate(shapeOf(input))) {
    if (axes.empty() ? size != 1 : !llvm::is_contained(axes, static_cast<int64_t>(axis)))
      shape.push_back(size);
    else if (size != 1)
      return badInput("cannot squeeze axis {} of {}", axis, formatShape(shapeOf(input)));
  }
  return b.reshape(input, shape);
}

Result<Outputs> importUnsqueeze(Node &node, Builder &b) {
  NEB_ASSIGN(std::optional<Shape> stated, node.listAttributeOrInput("axes", 1));
  if (!stated)
    return badInput("the axes are missing");
  Shape shape(shapeOf(node.input(0)));
  NEB_ASSIGN(Shape axes, resolveAxes(*stated, shape.size() + stated->size()));
  llvm::sort(axes);
  for (int64_t axis : axes)
    shape.insert(shape.begin() + axis, 1);
  return b.reshape(node.input(0), shape);
}

Result<Outputs> importTranspose(Node &node, Builder &b) {
  int64_t rank = rankOf(node.input(0));
  Shape stated =
      node.intsAttribute("perm").value_or(llvm::to_vector<4>(llvm::reverse(llvm::seq(rank))));
  NEB_ASSIGN(Shape permutation, resolveAxes(stated, rank));
  if (std::ssize(permutation) != rank)
    return badInput("{} does not permute {} axes", formatShape(stated), rank);
  return b.transpose(node.input(0), permutation);
}

Result<Outputs> importExpand(Node &node, Builder &b) {
  NEB_ASSIGN(Shape stated, node.integers(1));
  std::optional<Shape> shape = broadcastShapes(shapeOf(node.input(0)), stated);
  if (!shape)
    return badInput("cannot expand {} to {}", formatShape(shapeOf(node.input(0))),
                    formatShape(stated));
  NEB_TRY(checkShape(*shape));
  return b.broadcast(node.input(0), *shape);
}

Result<Outputs> importTile(Node &node, Builder &b) {
  Value result = node.input(0);
  NEB_ASSIGN(Shape repeats, node.integers(1));
  if (std::ssize(repeats) != rankOf(result))
    return badInput("it needs a count for each of {} axes, not {}", rankOf(result),
                    formatShape(repeats));
  for (auto [axis, count] : llvm::enumerate(repeats)) {
    Shape spread(shapeOf(result)), tiled(spread);
    spread.insert(spread.begin() + axis, count);
    NEB_TRY(checkShape(spread));
    tiled[axis] *= count;
    // An axis of size one needs only a broadcast, which later passes see through.
    result = shapeOf(result)[axis] == 1
                 ? b.broadcast(result, tiled)
                 : b.reshape(b.broadcast(b.unsqueeze(result, axis), spread), tiled);
  }
  return result;
}

constexpr Operator kOperators[] = {
    {"Expand", 8, "ti", importExpand, "Constant `shape`"},
    {"Flatten", 1, "t", importFlatten},
    {"Identity", 1, "t", importIdentity},
    {"Reshape", 5, "ti", importReshape, "Constant `shape`"},
    {"Shape", 1, "t", importShape},
    {"Size", 1, "t", importSize},
    {"Squeeze", 1, "t?i", importSqueeze, "Constant `axes`"},
    {"Tile", 6, "ti", importTile, "Constant `repeats`"},
    {"Transpose", 1, "t", importTranspose},
    {"Unsqueeze", 1, "t?i", importUnsqueeze, "Constant `axes`"},
};

} // namespace

llvm::ArrayRef<Operator> shapeOperators() { return kOperators; }

} // namespace neb::onnx_import
