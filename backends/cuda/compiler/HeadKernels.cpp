// Small kernels on tensors of [batch, heads, rows, columns], which stand round attention's own.
#include "backends/cuda/compiler/Attention.h"
#include "backends/cuda/compiler/Tiles.h"

namespace neb::cuda {
namespace {

struct HeadRow {
  Reg batch, head, row;
};

HeadRow splitRow(const Reg &number, const View &view) {
  Code &code = number.code();
  Reg rows = code.parameter(view.shape[2], code.i64),
      heads = code.parameter(view.shape[1], code.i64);
  return {number / rows / heads, number / rows % heads, number % rows};
}

} // namespace

void writeHeadSums(StepWriter &step, const View &parts, const View &sums) {
  int64_t sharers = parts.shape[1] / sums.shape[1], width = sums.shape[3];
  step.launchEach("head_sums", sums.elements(), [&](Code &code, const Reg &index) {
    auto [batch, head, row] = splitRow(index / width, sums);
    HeadMatrix first(code, parts, batch, head * sharers), target(code, sums, batch, head);
    Array terms = first.elements + first.offsetOf(row, index % width);
    Reg apart = code.parameter(parts.strides[1], code.i64);
    Regs sum = code.loop(0, sharers, 1, {code.constant(code.f32, 0)},
                         [&](const Reg &sharer, const Regs &before) {
                           return Regs{before[0] + terms.loadF32(sharer.to(code.i64) * apart)};
                         });
    target.elements.storeF32(target.offsetOf(row, index % width), sum[0]);
  });
  step.countBytes(parts.elements() * fusion::byteWidth(parts.element) +
                  sums.elements() * fusion::byteWidth(sums.element));
}

/// A warp takes each row.
View writeRowProducts(StepWriter &step, const View &first, const View &second) {
  View products = step.temporary(mlir::Float32Type::get(first.element.getContext()),
                                 reduceShape(first.shape, 3));
  step.launchEach(
      "row_products", products.elements() * kWarpSize, [&](Code &code, const Reg &index) {
        auto [batch, head, row] = splitRow(index / kWarpSize, first);
        HeadMatrix left(code, first, batch, head), right(code, second, batch, head);
        Reg lane = index % kWarpSize;
        Regs sum = code.loop(lane, left.width, kWarpSize, {code.constant(code.f32, 0)},
                             [&](const Reg &column, const Regs &before) {
                               return Regs{before[0] +
                                           left.elements.loadF32(left.offsetOf(row, column)) *
                                               right.elements.loadF32(right.offsetOf(row, column))};
                             });
        Reg total = code.reduceLanes(sum[0], kWarpSize, std::plus());
        code.buffer(products.place, code.f32).storeIf(lane == 0, index / kWarpSize, total);
      });
  return products;
}

} // namespace neb::cuda
