// Convolutions, as a sum of shifted products. That suits the short ones of language models.
#include "frontends/onnx/operators/Common.h"
#include "ir/semantics/Kernels.h"

namespace neb::onnx_import {
namespace {

/// Each element of the kernel adds ops to the graph.
constexpr int64_t kMostTaps = 64;

/// How the kernel moves over `[N, positions..., C]`. Each list has an entry for all of those axes.
struct Window {
  Shape before, padded, strides, dilations, result;
};

Result<Window> readWindow(Node &node, Sizes input, Sizes kernel) {
  size_t count = kernel.size();
  Shape strides = node.intsAttribute("strides").value_or(Shape(count, 1));
  Shape dilations = node.intsAttribute("dilations").value_or(Shape(count, 1));
  Shape pads = node.intsAttribute("pads").value_or(Shape(2 * count, 0));
  std::string rule = node.stringAttribute("auto_pad").value_or("NOTSET");
  auto areAll = [](Sizes sizes, size_t size, int64_t least) {
    return sizes.size() == size &&
           llvm::all_of(sizes, [&](int64_t each) { return each >= least && each <= INT32_MAX; });
  };
  if (!areAll(strides, count, 1) || !areAll(dilations, count, 1) || !areAll(pads, 2 * count, 0) ||
      Sizes(node.intsAttribute("kernel_shape").value_or(Shape(kernel))) != kernel ||
      !llvm::is_contained({"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"}, llvm::StringRef(rule)))
    return badInput("its attributes do not fit a kernel of shape {}", formatShape(kernel));

  Shape ones(input.size(), 1);
  Window window{Shape(input.size(), 0), Shape(input), ones, ones, Shape(input)};
  for (size_t axis = 1; axis <= count; ++axis) {
    int64_t stride = window.strides[axis] = strides[axis - 1];
    int64_t reach = (kernel[axis - 1] - 1) * (window.dilations[axis] = dilations[axis - 1]) + 1;
    int64_t before = pads[axis - 1], added = before + pads[count + axis - 1];
    if (rule.starts_with("SAME")) {
      added = std::max<int64_t>(0, (input[axis] - 1) / stride * stride + reach - input[axis]);
      before = (added + (rule == "SAME_LOWER")) / 2;
    }
    window.before[axis] = before;
    window.padded[axis] += added;
    if (window.padded[axis] < reach)
      return badInput("the kernel is longer than axis {} of its input", axis + 1);
    window.result[axis] = (window.padded[axis] - reach) / stride + 1;
  }
  NEB_TRY(checkShape(window.padded));
  return window;
}

/// Multiplies `[..., C]` by one element of the kernel, `[outputs, C / groups]`.
Value applyTap(Builder &b, Value input, Value tap, int64_t groups) {
  int64_t outputs = shapeOf(tap)[0], depth = shapeOf(tap)[1];
  if (depth == 1 && outputs == groups)
    return b.mul(input, b.reshape(tap, outputs));
  if (groups == 1)
    return b.matmul(input, tap, false, true);
  Shape shape(shapeOf(input));
  shape.back() = outputs;
  Value byGroup = b.reshape(input, {product(Sizes(shape).drop_back()), groups, depth});
  Value result = b.matmul(b.transpose(byGroup, {1, 0, 2}),
                          b.reshape(tap, {groups, outputs / groups, depth}), false, true);
  return b.reshape(b.transpose(result, {1, 0, 2}), shape);
}

/// It works with the channels last, as the layers on either side of it have them.
Result<Outputs> importConv(Node &node, Builder &b) {
  Value weight = node.input(1), bias = node.input(2);
  int64_t rank = rankOf(node.input(0)), groups = node.intAttribute("group").value_or(1);
  NEB_TRY(checkRank(node.input(0), 3));
  NEB_TRY(checkRank(weight, rank, rank));
  Value input = moveAxis(b, node.input(0), 1, rank - 1);
  int64_t outputs = shapeOf(weight)[0], depth = shapeOf(weight)[1], inputs = shapeOf(input).back();
  if (groups < 1 || inputs % groups != 0 || inputs / groups != depth || outputs % groups != 0 ||
      sizeOf(weight) == 0 || (bias && shapeOf(bias) != Sizes(outputs)))
    return badInput("weights of shape {} or their bias do not fit an input of shape {}",
                    formatShape(shapeOf(weight)), formatShape(shapeOf(node.input(0))));
  Sizes kernel = shapeOf(weight).drop_front(2);
  if (product(kernel) > kMostTaps)
    return badInput("a kernel of more than {} elements is not supported", kMostTaps);
  NEB_ASSIGN(Window window, readWindow(node, shapeOf(input), kernel));
  Shape shape = window.result;
  shape.back() = outputs;
  NEB_TRY(checkShape(shape));

  Value padded = b.pad(input, window.before, window.padded), sum;
  Value taps = b.reshape(weight, {outputs, depth, product(kernel)});
  kernels::forEachIndex(kernel, [&](Sizes offsets, int64_t tap) {
    Shape starts(rank, 0);
    for (auto [axis, offset] : llvm::enumerate(offsets))
      starts[axis + 1] = offset * window.dilations[axis + 1];
    Value term = applyTap(b, b.slice(padded, starts, window.result, window.strides),
                          b.reshape(b.sliceAxis(taps, 2, tap, 1), {outputs, depth}), groups);
    sum = sum ? b.add(sum, term) : term;
  });
  return moveAxis(b, bias ? b.add(sum, bias) : sum, rank - 1, 1);
}

constexpr Operator kOperators[] = {
    {"Conv", 1, "FF?F", importConv, "A kernel of at most 64 elements"},
};

} // namespace

llvm::ArrayRef<Operator> convolutionOperators() { return kOperators; }

} // namespace neb::onnx_import
