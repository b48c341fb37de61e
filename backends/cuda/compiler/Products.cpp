#include "backends/cuda/compiler/Products.h"

#include "backends/fusion/Pitch.h"

namespace neb::cuda {

static_assert(llvm::to_underlying(fusion::Space::Scratch) == format::SPACE_SCRATCH &&
              llvm::to_underlying(fusion::Space::Argument) == format::SPACE_ARGUMENT &&
              llvm::to_underlying(fusion::Space::Result) == format::SPACE_RESULT &&
              llvm::to_underlying(fusion::Space::Variable) == format::SPACE_VARIABLE &&
              llvm::to_underlying(fusion::Space::Constant) == format::SPACE_CONSTANT &&
              llvm::to_underlying(fusion::Space::Task) == format::SPACE_WORKSPACE);

format::Word encode(const Argument &argument) {
  format::Word word;
  if (const auto *place = std::get_if<fusion::Place>(&argument)) {
    word.set_space(static_cast<format::Space>(place->space));
    word.set_index(place->index);
    word.set_offset(place->offsetBytes);
  } else if (const auto *number = std::get_if<int64_t>(&argument)) {
    word.set_space(format::SPACE_NUMBER);
    word.set_offset(*number);
  } else {
    word.set_space(format::SPACE_DIVERGED);
  }
  return word;
}

namespace {

/// The leading dimension, if the last two axes lie as cuBLAS's matrices do: column by column.
std::optional<int64_t> leadingDimension(const View &view) {
  int64_t rows = view.shape.end()[-2], columns = view.shape.back();
  int64_t leading = columns == 1 ? rows : view.strides.back();
  if ((rows == 1 || view.strides.end()[-2] == 1) && leading >= rows)
    return leading;
  return std::nullopt;
}

/// An axis of a batch of products, with the strides of A, B and C.
struct BatchAxis {
  int64_t size = 1;
  std::array<int64_t, 3> strides = {};
};

/// Joins axes that follow one another in all three operands.
llvm::SmallVector<BatchAxis> batchAxes(const std::array<View, 3> &views) {
  llvm::SmallVector<BatchAxis> axes;
  for (auto [index, size] : llvm::enumerate(llvm::ArrayRef(views[2].shape).drop_back(2))) {
    BatchAxis axis = {size,
                      {views[0].strides[index], views[1].strides[index], views[2].strides[index]}};
    auto follows = [&](int view) { return axes.back().strides[view] == size * axis.strides[view]; };
    if (size == 1)
      continue;
    if (!axes.empty() && llvm::all_of(llvm::seq(3), follows))
      axis.size *= axes.pop_back_val().size;
    axes.push_back(axis);
  }
  return axes;
}

struct Planner {
  void add(const View &lhs, const View &rhs, const View &result, bool accumulate) {
    // A result that lies row by row is the column-major result of the transposed product.
    if (!leadingDimension(result))
      return add(rhs.transposed(), lhs.transposed(), result.transposed(), accumulate);
    if ((lhs.element.isBF16() || takesTf32) && addAlignedParts(lhs, rhs, result, accumulate))
      return;
    std::array<View, 3> views = {lhs, rhs, result};
    // One call takes one stride for each operand. It gets the longest axis whose strides are not
    // negative, and each index of the others gets a call.
    llvm::SmallVector<BatchAxis> axes = batchAxes(views);
    axes.emplace_back();
    BatchAxis *longest = std::ranges::max_element(axes, {}, [](const BatchAxis &axis) {
      return std::ranges::min(axis.strides) < 0 ? 0 : axis.size;
    });
    BatchAxis inCall = std::exchange(*longest, {});

    format::Gemm gemm;
    gemm.set_arithmetic(lhs.element.isF64()    ? format::Gemm::F64
                        : lhs.element.isBF16() ? format::Gemm::BF16
                        : takesTf32            ? format::Gemm::TF32
                                               : format::Gemm::F32);
    gemm.set_m(narrow(result.shape.end()[-2]));
    gemm.set_n(narrow(result.shape.back()));
    gemm.set_k(narrow(lhs.shape.back()));
    gemm.set_batch(narrow(inCall.size));
    gemm.set_accumulate(accumulate);
    gemm.set_rounds_result(result.element.isBF16());
    int64_t calls = fusion::product(fusion::Sizes(result.shape).drop_back(2)) / inCall.size;
    for (int64_t call = 0; call < calls; ++call) {
      for (auto [index, view, matrices] : llvm::enumerate(
               views, std::array{gemm.mutable_a(), gemm.mutable_b(), gemm.mutable_c()})) {
        fusion::Place start = view.place;
        int64_t rest = call;
        for (const BatchAxis &axis : axes) {
          start.offsetBytes +=
              rest % axis.size * axis.strides[index] * fusion::byteWidth(view.element);
          rest /= axis.size;
        }
        *matrices->mutable_start() = encode(start);
        matrices->set_transposed(!leadingDimension(view));
        matrices->set_leading(
            narrow(*leadingDimension(matrices->transposed() ? view.transposed() : view)));
        matrices->set_stride(inCall.strides[index]);
      }
      gemms.push_back(gemm);
    }
  }

  /// cuBLAS has its fastest kernels only for aligned sizes. So the last few classes of a vocabulary
  /// get a call of their own. Returns false if no size asks for that.
  bool addAlignedParts(const View &lhs, const View &rhs, const View &result, bool accumulate) {
    size_t down = result.shape.size() - 2, across = down + 1;
    auto tailOf = [](const View &view, size_t axis) {
      bool matters = view.strides[axis] == 1 && view.shape[axis] >= fusion::kLeastAlignedWidth;
      return matters ? view.shape[axis] % kRowAlignment : 0;
    };
    auto split = [](int64_t size, int64_t tail, auto addPart) {
      if (tail > 0) {
        addPart(size - tail, tail);
        addPart(0, size - tail);
      }
      return tail > 0;
    };
    return split(lhs.shape[down], std::max(tailOf(lhs, down), tailOf(result, down)),
                 [&](int64_t first, int64_t count) {
                   add(lhs.part(down, first, count), rhs, result.part(down, first, count),
                       accumulate);
                 }) ||
           split(rhs.shape[across], tailOf(rhs, across),
                 [&](int64_t first, int64_t count) {
                   add(lhs, rhs.part(across, first, count), result.part(across, first, count),
                       accumulate);
                 }) ||
           split(lhs.shape[across], std::max(tailOf(lhs, across), tailOf(rhs, down)),
                 [&](int64_t first, int64_t count) {
                   add(lhs.part(across, first, count), rhs.part(down, first, count), result,
                       accumulate || first == 0);
                 });
  }

  int32_t narrow(int64_t size) {
    overflowed |= size > INT32_MAX;
    return static_cast<int32_t>(size);
  }

  bool takesTf32;
  bool overflowed = false;
  std::vector<format::Gemm> gemms;
};

} // namespace

std::vector<format::Gemm> planProduct(const View &lhs, const View &rhs, const View &result,
                                      bool accumulate, bool takesTf32) {
  Planner planner = {takesTf32};
  planner.add(lhs, rhs, result, accumulate);
  if (planner.overflowed)
    planner.gemms.clear();
  return planner.gemms;
}

} // namespace neb::cuda
