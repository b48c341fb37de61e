#include "backends/fusion/Layout.h"

#include <numeric>

namespace neb::fusion {

int64_t product(Sizes sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

int64_t columnAxis(Sizes shape) {
  int64_t axis = static_cast<int64_t>(shape.size()) - 1;
  while (axis >= 0 && shape[axis] == 1)
    --axis;
  return axis;
}

static llvm::SmallVector<Run, 2> runsOf(const Layout &layout, int64_t axes) {
  llvm::SmallVector<Run, 2> runs;
  for (int64_t axis = 0; axis < axes; ++axis) {
    Run run = {layout.shape[axis], layout.strides[axis]};
    if (run.size == 1)
      continue;
    if (!runs.empty() && runs.back().stride == run.size * run.stride)
      run.size *= runs.pop_back_val().size;
    runs.push_back(run);
  }
  return runs;
}

Layout Layout::dense(Sizes shape) {
  Layout layout = uniform(shape);
  for (int64_t axis = layout.rank() - 1, stride = 1; axis >= 0; stride *= shape[axis--])
    layout.strides[axis] = shape[axis] == 1 ? 0 : stride;
  return layout;
}

Layout Layout::uniform(Sizes shape) { return {Shape(shape), Shape(shape.size(), 0)}; }

bool Layout::holdsMatrices() const {
  Run rows = {shape[rank() - 2], strides[rank() - 2]}, columns = {shape.back(), strides.back()};
  if (rows.size == 1 || columns.size == 1)
    return rows.size * columns.size == 1 || rows.stride + columns.stride > 0;
  return (columns.stride == 1 && rows.stride >= columns.size) ||
         (rows.stride == 1 && columns.stride >= rows.size);
}

std::optional<Layout> Layout::reshaped(Sizes newShape) const {
  auto runs = runsOf(*this, rank());
  Layout result = uniform(newShape);
  result.offset = offset;
  // Each new axis, from the innermost, must be a factor of what is left of one run.
  for (int64_t axis = result.rank() - 1; axis >= 0; --axis) {
    int64_t size = newShape[axis];
    if (size == 1)
      continue;
    Run run = runs.pop_back_val();
    if (run.size % size != 0)
      return std::nullopt;
    result.strides[axis] = run.stride;
    if (run.size > size)
      runs.push_back({run.size / size, run.stride * size});
  }
  return result;
}

Layout Layout::permuted(Sizes permutation) const {
  Layout result = {{}, {}, offset};
  for (int64_t axis : permutation) {
    result.shape.push_back(shape[axis]);
    result.strides.push_back(strides[axis]);
  }
  return result;
}

Layout Layout::resized(Sizes newShape) const { return {Shape(newShape), strides, offset}; }

Layout Layout::sliced(Sizes starts, Sizes steps, Sizes newShape) const {
  Layout result = resized(newShape);
  for (int64_t axis = 0; axis < rank(); ++axis) {
    result.offset += starts[axis] * strides[axis];
    result.strides[axis] *= newShape[axis] == 1 ? 0 : steps[axis];
  }
  return result;
}

/// An element's number is written in the mixed radix of the runs. Each axis must move one digit.
std::optional<Layout> Layout::within(const Layout &stored) const {
  Layout result = uniform(shape);
  result.offset = stored.offset;
  int64_t unit = 1, placed = llvm::count(strides, 0);
  auto runs = runsOf(stored, stored.rank());
  for (const Run &run : llvm::reverse(runs)) {
    int64_t digit = offset / unit % run.size, lowest = digit, highest = digit;
    result.offset += digit * run.stride;
    for (auto [size, stride, own] : llvm::zip_equal(shape, strides, result.strides))
      if (stride != 0 && stride % unit == 0 && std::abs(stride) < unit * run.size) {
        (stride < 0 ? lowest : highest) += (size - 1) * (stride / unit);
        own = stride / unit * run.stride;
        ++placed;
      }
    if (lowest < 0 || highest >= run.size)
      return std::nullopt;
    unit *= run.size;
  }
  return placed == rank() ? std::optional(result) : std::nullopt;
}

Addressing Layout::addressing(bool byColumn) const {
  int64_t axis = byColumn ? columnAxis(shape) : -1;
  Addressing result = {runsOf(*this, axis < 0 ? rank() : axis), axis < 0 ? 0 : strides[axis],
                       offset};
  if (result.rows.size() == 1 && result.rows.front().stride == 0)
    result.rows.clear();
  return result;
}

} // namespace neb::fusion
