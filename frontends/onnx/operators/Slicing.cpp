// Operators that cut tensors apart, join them and pad them.
#include "frontends/onnx/Limits.h"
#include "frontends/onnx/operators/Common.h"

namespace neb::onnx_import {
namespace {

/// For what is done by listing an index, or making an op, for each element of an axis.
Status checkListable(int64_t count, int64_t most = kMostComputedElements) {
  if (count > most)
    return badInput("doing this {} times along an axis is not supported; the most is {}", count,
                    most);
  return {};
}

/// One axis of a slice, with the specification's clamping.
Result<Value> sliceAlong(Builder &b, Value input, int64_t axis, int64_t start, int64_t end,
                         int64_t step) {
  int64_t size = shapeOf(input)[axis];
  if (size == 0)
    return input;
  start += start < 0 ? size : 0;
  end += end < 0 ? size : 0;
  step = std::clamp(step, -size, size);
  if (step < 0) {
    NEB_TRY(checkListable(size / -step));
    Shape indices;
    for (int64_t i = std::clamp<int64_t>(start, 0, size - 1); i > end && i >= 0; i += step)
      indices.push_back(i);
    return b.gather(input, integerConstant(b, indices), axis);
  }
  Shape starts(rankOf(input), 0), shape(shapeOf(input));
  starts[axis] = std::clamp<int64_t>(start, 0, size);
  shape[axis] = llvm::divideCeil(std::clamp(end, starts[axis], size) - starts[axis], step);
  return b.slice(input, starts, shape, shapeAlong(shape.size(), axis, step));
}

Result<Outputs> importSlice(Node &node, Builder &b) {
  Value result = node.input(0);
  NEB_ASSIGN(Shape starts, node.integers(1));
  NEB_ASSIGN(Shape ends, node.integers(2));
  NEB_ASSIGN(Shape axes, node.input(3) ? node.integers(3)
                                       : llvm::to_vector<4>(llvm::seq<int64_t>(starts.size())));
  NEB_ASSIGN(Shape steps, node.input(4) ? node.integers(4) : Shape(starts.size(), 1));
  NEB_ASSIGN(axes, resolveAxes(axes, rankOf(result)));
  if (!llvm::all_equal({starts.size(), ends.size(), axes.size(), steps.size()}) ||
      llvm::is_contained(steps, 0))
    return badInput("it needs as many starts, ends, axes and steps, and no step of zero");
  for (auto [axis, start, end, step] : llvm::zip(axes, starts, ends, steps)) {
    NEB_ASSIGN(result, sliceAlong(b, result, axis, start, end, step));
  }
  return result;
}

Result<Value> concatenate(Builder &b, const Values &inputs, int64_t axis) {
  Shape expected(shapeOf(inputs.front()));
  for (Value input : inputs) {
    if (rankOf(input) > axis)
      expected[axis] = shapeOf(input)[axis];
    if (shapeOf(input) != Sizes(expected))
      return badInput("cannot join {} and {} along axis {}", formatShape(shapeOf(inputs.front())),
                      formatShape(shapeOf(input)), axis);
  }
  return b.concat(inputs, axis);
}

Result<Outputs> importConcat(Node &node, Builder &b) {
  NEB_ASSIGN(int64_t axis, node.axisOf(node.input(0), 0));
  return concatenate(b, node.inputs(), axis);
}

Result<Outputs> importConcatFromSequence(Node &node, Builder &b) {
  Values inputs = *node.binding(0).sequence;
  if (inputs.empty() || !llvm::all_equal(llvm::map_range(inputs, rankOf)))
    return badInput("it needs at least one tensor, and all of one rank");
  bool stacks = node.flag("new_axis");
  NEB_ASSIGN(int64_t axis,
             resolveAxis(node.intAttribute("axis").value_or(0), rankOf(inputs.front()) + stacks));
  if (stacks)
    for (Value &input : inputs)
      input = b.unsqueeze(input, axis);
  return concatenate(b, inputs, axis);
}

Result<Values> split(Builder &b, Value input, int64_t axis, Sizes sizes) {
  Values parts;
  int64_t start = 0, length = shapeOf(input)[axis];
  for (int64_t size : sizes) {
    if (size < 0 || size > length - start)
      break;
    parts.push_back(b.sliceAxis(input, axis, start, size));
    start += size;
  }
  if (start != length || parts.size() != sizes.size())
    return badInput("cannot split {} elements into {}", length, formatShape(sizes));
  return parts;
}

/// `count` parts of `size`, as far as `length` reaches.
Shape equalParts(int64_t length, int64_t size, int64_t count) {
  Shape sizes;
  for (int64_t part = 0; part < count; ++part)
    sizes.push_back(std::clamp<int64_t>(length - part * size, 0, size));
  return sizes;
}

Result<Outputs> importSplit(Node &node, Builder &b) {
  Value input = node.input(0);
  NEB_ASSIGN(int64_t axis, node.axisOf(input, 0));
  NEB_ASSIGN(std::optional<Shape> sizes, node.listAttributeOrInput("split", 1));
  int64_t length = shapeOf(input)[axis], count = node.outputCount();
  if (node.intAttribute("num_outputs").value_or(count) != count)
    return badInput("num_outputs differs from its {} outputs", count);
  return split(b, input, axis,
               sizes.value_or(equalParts(length, llvm::divideCeil(length, count), count)));
}

Result<Outputs> importSplitToSequence(Node &node, Builder &b) {
  Value input = node.input(0);
  NEB_ASSIGN(int64_t axis, node.axisOf(input, 0));
  NEB_ASSIGN(Shape sizes, node.input(1) ? node.integers(1) : Shape{1});
  int64_t length = shapeOf(input)[axis];
  if ((!node.input(1) || rankOf(node.input(1)) == 0) && sizes.front() > 0) {
    int64_t count = llvm::divideCeil(length, sizes.front());
    NEB_TRY(checkListable(count, kMostComputedElements / 16));
    sizes = equalParts(length, sizes.front(), count);
  }
  NEB_ASSIGN(Values parts, split(b, input, axis, sizes));
  if (!node.flag("keepdims", true) && !node.input(1)) {
    Shape shape(shapeOf(input));
    shape.erase(shape.begin() + axis);
    for (Value &part : parts)
      part = b.reshape(part, shape);
  }
  return Outputs::sequence(parts);
}

/// The element that position `index`, outside an axis of `size`, repeats.
int64_t paddedSource(llvm::StringRef mode, int64_t index, int64_t size) {
  if (mode == "wrap")
    return llvm::mod(index, size);
  if (mode == "edge" || size == 1)
    return std::clamp<int64_t>(index, 0, size - 1);
  int64_t period = 2 * (size - 1), phase = llvm::mod(index, period);
  return std::min(phase, period - phase);
}

/// A negative pad removes elements, and what is left is what the modes repeat.
Result<Value> padAlong(Builder &b, Value input, int64_t axis, int64_t before, int64_t after,
                       llvm::StringRef mode, Value filler) {
  int64_t size = shapeOf(input)[axis];
  if (!llvm::isInt<24>(before) || !llvm::isInt<24>(after) || before + size + after < 0)
    return badInput("the pads {} and {} do not fit an axis of size {}", before, after, size);
  int64_t padded = before + size + after, start = std::clamp<int64_t>(-before, 0, size);
  int64_t kept = std::clamp(size + after, start, size) - start;
  int64_t leading = std::clamp<int64_t>(before, 0, padded);
  input = b.sliceAxis(input, axis, start, kept);
  if (padded == kept)
    return input;
  if (mode == "constant") {
    auto block = [&](int64_t length) {
      Shape shape(shapeOf(input));
      shape[axis] = length;
      return b.broadcast(filler, shape);
    };
    return b.concat({block(leading), input, block(padded - leading - kept)}, axis);
  }
  if (kept == 0)
    return badInput("cannot repeat the elements of an empty axis");
  NEB_TRY(checkListable(padded));
  Shape indices;
  for (int64_t index : llvm::seq(padded))
    indices.push_back(paddedSource(mode, index - leading, kept));
  return b.gather(input, integerConstant(b, indices), axis);
}

Result<Outputs> importPad(Node &node, Builder &b) {
  Value result = node.input(0);
  std::string mode = node.stringAttribute("mode").value_or("constant");
  if (!llvm::is_contained({"constant", "reflect", "edge", "wrap"}, mode))
    return badInput("the mode \"{}\" is not supported", mode);
  NEB_ASSIGN(Shape pads, node.integers(1));
  NEB_ASSIGN(Shape axes,
             node.input(3) ? node.integers(3) : llvm::to_vector<4>(llvm::seq(rankOf(result))));
  NEB_ASSIGN(axes, resolveAxes(axes, rankOf(result)));
  Value filler = node.input(2) ? node.input(2) : b.splat({}, elementTypeOf(result), 0);
  if (pads.size() != 2 * axes.size() || sizeOf(filler) != 1)
    return badInput("it needs two pads for each axis, and one value to fill with");

  filler = b.reshape(filler, {});
  for (auto [axis, before, after] : llvm::zip(axes, pads, llvm::drop_begin(pads, axes.size()))) {
    NEB_ASSIGN(result, padAlong(b, result, axis, before, after, mode, filler));
    NEB_TRY(checkShape(shapeOf(result)));
  }
  return result;
}

constexpr Operator kOperators[] = {
    {"Concat", 4, "T*", importConcat},
    {"ConcatFromSequence", 11, "s", importConcatFromSequence},
    {"Pad", 11, "Ti?Ti", importPad, "Constant `pads` and `axes`"},
    {"Slice", 10, "tii?ii", importSlice, "Constant bounds, axes and steps"},
    {"Split", 2, "t?i", importSplit, "Constant `split`"},
    {"SplitToSequence", 11, "t?i", importSplitToSequence, "Constant `split`"},
};

} // namespace

llvm::ArrayRef<Operator> slicingOperators() { return kOperators; }

} // namespace neb::onnx_import
