// The products of a mixture of experts. Only the card knows how many rows each expert has, and
// cuBLAS would have to be told. So the rows are sorted by their choices, and a kernel of our own
// multiplies tiles of them on the tensor cores. Its grid is that of the worst case.
#include "backends/cuda/compiler/Tiles.h"

namespace neb::cuda {
namespace {

constexpr int kThreads = 4 * kWarpSize;
/// A block gives a square of the result, and goes along the sum in steps of `kDepth`.
constexpr int64_t kSide = kThreads / kWarpSize * kFragmentRows, kDepth = 32;

/// Where each expert's rows start among the sorted ones, and where the last one's end.
View writeStarts(StepWriter &step, const View &sorted, int64_t experts) {
  View starts = step.temporary(sorted.element, experts + 1);
  step.launchEach("starts", experts + 1, [&](Code &code, const Reg &expert) {
    Array keys = code.buffer(sorted.place, code.i64);
    Regs all = {code.constant(code.i64, 0), code.parameter(sorted.elements(), code.i64)};
    Regs bounds = code.repeat(all, [&](const Regs &now) {
      Reg middle = (now[0] + now[1]) >> 1, isBefore = indexOf(keys.load(middle)) < expert;
      Reg low = select(isBefore, middle + 1, now[0]), high = select(isBefore, now[1], middle);
      return Regs{low, high, low < high};
    });
    code.buffer(starts.place, code.i64).store(expert, bounds[0]);
  });
  return starts;
}

/// What the two kernels share. All indices are i64.
class Block {
public:
  Block(Code &code, const View &sorted, const View &starts, bool keepsF32)
      : code(code), keys(code.buffer(sorted.place, code.i64)),
        starts(code.buffer(starts.place, code.i64)), left(code, kSide, kDepth),
        right(code, kSide, kDepth), multiplier(code, keepsF32) {}

  Reg size(int64_t value) const { return code.parameter(value, code.i64); }

  /// An element of a dense matrix whose rows are taken in sorted order, or zero past its edges.
  Regs loadSorted(const Array &matrix, const Reg &width, const Reg &row, const Reg &end,
                  const Reg &column) const {
    return code.when(
        (row < end) & (column < width),
        [&] { return Regs{matrix.loadF32(positionOf(keys.load(row)) * width + column)}; }, {0.0});
  }

  /// Sums the products of the two tiles, which `fill` makes for each step along the sum.
  Regs multiply(const Reg &begin, const Reg &end,
                llvm::function_ref<void(const Reg &)> fill) const {
    return code.loop(begin, end, kDepth, multiplier.zeros(kSide), [&](const Reg &at, Regs sums) {
      code.barrier();
      fill(at);
      code.barrier();
      for (auto [sum, term] : llvm::zip_equal(sums, multiplier.dotRows(left, right, false)))
        sum = sum + term;
      return sums;
    });
  }

  /// Calls `visit(row, column, value)` for the values of this thread that lie within the ends.
  void store(const Regs &sums, const Reg &firstRow, const Reg &rowEnd, const Reg &firstColumn,
             const Reg &columnEnd,
             llvm::function_ref<void(const Reg &, const Reg &, const Reg &)> visit) const {
    for (auto [position, value] : llvm::enumerate(sums)) {
      Reg row = firstRow + multiplier.rowOf(position).to(code.i64);
      Reg column = firstColumn + multiplier.columnOf(position).to(code.i64);
      code.when((row < rowEnd) & (column < columnEnd), [&] { visit(row, column, value); });
    }
  }

  Code &code;
  Array keys, starts;
  Tile left, right;
  Multiplier multiplier;
};

/// The expert, and the first and the end of the sorted rows, of one of all experts' tiles of rows.
Regs findRows(const Block &block, const Reg &tile, int64_t experts) {
  Reg zero = block.code.constant(block.code.i64, 0);
  return block.code.loop(
      0, block.size(experts), 1, {zero, zero, zero, tile}, [&](const Reg &expert, const Regs &now) {
        Reg start = block.starts.load(expert), end = block.starts.load(expert + 1);
        Reg tiles = (end - start + (kSide - 1)) / kSide, isOwn = (now[3] >= 0) & (now[3] < tiles);
        return Regs{select(isOwn, expert, now[0]), select(isOwn, start + now[3] * kSide, now[1]),
                    select(isOwn, end, now[2]), now[3] - tiles};
      });
}

void writeProduct(const Block &block, const Operands &operands, int packedBits) {
  Code &code = block.code;
  const View &lhs = operands.inputs[0], &weights = operands.inputs[1];
  Reg depth = block.size(lhs.shape[1]), width = block.size(weights.shape[2]);
  Reg across = (width + (kSide - 1)) / kSide, index = code.block().to(code.i64);
  Regs rows = findRows(block, index / across, weights.shape[0]);
  Reg firstColumn = index % across * kSide, matrix = rows[0] * depth * width;
  Array inputs = code.buffer(lhs.place, lhs.element);
  Array results = code.buffer(operands.outputs[0].place, code.f32);
  bool isByRow = weights.strides[2] == 1;
  int share = packedBits ? kPackedShare : 1;

  auto loadWeights = [&](const Reg &k, const Reg &n) {
    Reg offset = matrix + (isByRow ? k * width + n : n * depth + k);
    if (!packedBits)
      return Regs{code.buffer(weights.place, weights.element).loadF32(offset)};
    return llvm::map_to_vector<4>(loadPacked(code, weights, packedBits, offset), [&](Reg value) {
      if (lhs.element.isF32())
        return value;
      value = code.map(fusion::Movement::Convert, {value}, code.f32, lhs.element);
      return code.map(fusion::Movement::Convert, {value}, lhs.element, code.f32);
    });
  };
  code.when(rows[1] < rows[2], [&] {
    Regs sums = block.multiply(0, depth, [&](const Reg &at) {
      block.left.fill(code, 1, /*downward=*/false, [&](const Reg &row, const Reg &k) {
        return block.loadSorted(inputs, depth, rows[1] + row.to(code.i64), rows[2],
                                at + k.to(code.i64));
      });
      block.right.fill(code, share, isByRow, [&](const Reg &row, const Reg &column) {
        Reg n = firstColumn + row.to(code.i64), k = at + column.to(code.i64);
        return code.when((n < width) & (k < depth), [&] { return loadWeights(k, n); },
                         Regs(share, 0.0));
      });
    });
    block.store(sums, rows[1], rows[2], firstColumn, width,
                [&](const Reg &row, const Reg &column, const Reg &value) {
                  results.store(positionOf(block.keys.load(row)) * width + column, value);
                });
  });
}

void writeOuter(const Block &block, const Operands &operands, bool accumulate) {
  Code &code = block.code;
  const View &lhs = operands.inputs[0], &rhs = operands.inputs[1];
  Reg height = block.size(lhs.shape[1]), width = block.size(rhs.shape[1]);
  Reg down = (height + (kSide - 1)) / kSide, across = (width + (kSide - 1)) / kSide;
  Reg index = code.block().to(code.i64), expert = index / across / down;
  Reg firstRow = index / across % down * kSide, firstColumn = index % across * kSide;
  Reg end = block.starts.load(expert + 1);
  Array lefts = code.buffer(lhs.place, lhs.element), rights = code.buffer(rhs.place, rhs.element);
  Array results = code.buffer(operands.outputs[0].place, code.f32) + expert * height * width;

  Regs sums = block.multiply(block.starts.load(expert), end, [&](const Reg &at) {
    auto fill = [&](const Tile &tile, const Array &matrix, const Reg &size, const Reg &first) {
      tile.fill(code, 1, /*downward=*/true, [&](const Reg &row, const Reg &column) {
        return block.loadSorted(matrix, size, at + column.to(code.i64), end,
                                first + row.to(code.i64));
      });
    };
    fill(block.left, lefts, height, firstRow);
    fill(block.right, rights, width, firstColumn);
  });
  block.store(sums, firstRow, height, firstColumn, width,
              [&](const Reg &row, const Reg &column, const Reg &value) {
                Array place = results + (row * width + column);
                place.store(0, accumulate ? place.load(0) + value : value);
              });
}

} // namespace

void writeRouted(StepWriter &step, const Operands &operands, int packedBits, bool accumulate,
                 bool keepsF32) {
  fusion::Sizes lhs = operands.inputs[0].shape, result = operands.outputs[0].shape;
  bool isOuter = result.size() == 3;
  int64_t experts = isOuter ? result[0] : operands.inputs[1].shape[0];
  View sorted = writeSortedKeys(step, operands.inputs[2]);
  View starts = writeStarts(step, sorted, experts);
  int64_t down =
      isOuter ? experts * divideUp(lhs[1], kSide) : lhs[0] / kSide + std::min(experts, lhs[0]);
  step.launch(isOuter ? "routed_outer" : "routed", down * divideUp(result.back(), kSide), kThreads,
              [&](Code &code) {
                Block block(code, sorted, starts, keepsF32);
                isOuter ? writeOuter(block, operands, accumulate)
                        : writeProduct(block, operands, packedBits);
              });
}

} // namespace neb::cuda
