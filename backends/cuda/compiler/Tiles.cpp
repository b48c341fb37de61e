#include "backends/cuda/compiler/Tiles.h"

namespace neb::cuda {

constexpr int kWidestVector = 4;

HeadMatrix::HeadMatrix(Code &code, const View &view, const Reg &batch, const Reg &head)
    : rows(code.parameter(view.shape[2], code.i32)),
      rowStride(code.parameter(view.strides[2], code.i64)),
      columnStride(view.strides[3] == 1 ? Reg(1) : code.parameter(view.strides[3], code.i64)),
      width(view.shape[3]) {
  Reg offset = batch * code.parameter(view.strides[0], code.i64);
  offset = offset + head * code.parameter(view.strides[1], code.i64);
  elements = code.buffer(view.place, view.element) + offset;
  auto isWhole = [](int64_t count) { return count % kWidestVector == 0; };
  bool isAligned = view.strides[3] == 1 && isWhole(width) &&
                   isWhole(view.place.offsetBytes / fusion::byteWidth(view.element)) &&
                   llvm::all_of(fusion::Sizes(view.strides).drop_back(), isWhole);
  vector = isAligned ? kWidestVector : 1;
}

Reg HeadMatrix::offsetOf(const Reg &row, const Reg &column) const {
  mlir::Type i64 = rowStride.type();
  return row.to(i64) * rowStride + column.to(i64) * columnStride;
}

/// An odd multiple of four, which puts the reads of both products in 32 different banks.
static int64_t strideFor(int64_t width) { return roundUp(width, kFragmentColumns) + 4; }

int64_t Tile::bytes(int64_t rows, int64_t width) {
  return rows * strideFor(width) * static_cast<int64_t>(sizeof(float));
}

Tile::Tile(Code &code, int64_t rows, int64_t width)
    : rows(rows), width(roundUp(width, kFragmentColumns)), stride(strideFor(width)),
      elements(code.shared(code.f32, rows * stride)) {}

void Tile::fill(const HeadMatrix &source, const Reg &firstRow) const {
  // A thread starts this many loads before it waits for one.
  constexpr int64_t kMostInFlight = 4;
  Code &code = firstRow.code();
  int vector = source.vector;
  int64_t perRow = width / vector, count = rows * perRow;
  int64_t inFlight = std::min(kMostInFlight, divideUp(count, code.threads));
  auto alignment = [&](const Array &array, int i) {
    int64_t bytes = fusion::byteWidth(array.element);
    return static_cast<int>(llvm::MinAlign(vector * bytes, i * bytes));
  };
  code.loop(0, count, inFlight * code.threads, [&](const Reg &first) {
    llvm::SmallVector<std::tuple<Reg, Array, Regs>> pieces;
    for (int64_t turn = 0; turn < inFlight; ++turn) {
      Reg piece = first + code.thread() + turn * code.threads;
      Reg row = piece / perRow, column = piece % perRow * vector, isInTile = piece < count;
      Array from = source.elements + source.offsetOf(firstRow + row, column);
      auto load = [&] {
        return llvm::map_to_vector<4>(llvm::seq(vector),
                                      [&](int i) { return from.load(i, alignment(from, i)); });
      };
      Reg exists = isInTile & (firstRow + row < source.rows) & (column < source.width);
      pieces.emplace_back(isInTile, elements + (row * stride + column),
                          code.when(exists, load, Regs(vector, 0)));
    }
    for (const auto &[isInTile, to, values] : pieces)
      code.when(isInTile, [&] {
        for (int i = 0; i < vector; ++i)
          to.store(
              i,
              code.map(fusion::Movement::Convert, {values[i]}, source.elements.element, code.f32),
              alignment(to, i));
      });
  });
}

void Tile::fill(Code &code, int share, bool downward,
                llvm::function_ref<Regs(const Reg &, const Reg &)> load) const {
  int64_t perLine = (downward ? rows : width) / share;
  llvm::SmallVector<std::pair<Array, Regs>> pieces;
  for (int64_t first = 0; first < rows * width / share; first += code.threads) {
    Reg piece = code.thread() + first, line = piece / perLine, along = piece % perLine * share;
    Reg row = downward ? along : line, column = downward ? line : along;
    pieces.emplace_back(elements + (row * stride + column), load(row, column));
  }
  for (const auto &[to, values] : pieces)
    for (int i = 0; i < share; ++i)
      to.store(downward ? i * stride : i, values[i]);
}

Multiplier::Multiplier(Code &code, bool keepsF32)
    : code(code), keepsF32(keepsF32), g(code.thread() % kWarpSize / kLanesPerRow),
      t(code.thread() % kLanesPerRow), firstRow(code.thread() / kWarpSize * kFragmentRows) {}

Reg Multiplier::rowOf(size_t position) const { return firstRow + g + 8 * halfOf(position); }

Reg Multiplier::columnOf(size_t position) const {
  return t * 2 + (position / kFragmentValues * kFragmentColumns + position % 2);
}

Regs Multiplier::zeros(int64_t width) const {
  return Regs(divideUp(width, kFragmentColumns) * kFragmentValues, code.constant(code.f32, 0));
}

Multiplier::Operand Multiplier::split(const Regs &values) const {
  auto round = [&](const Reg &x) { return code.intrinsic("llvm.nvvm.f2tf32.rna", code.i32, {x}); };
  Operand operand;
  for (const Reg &value : values) {
    operand.high.push_back(round(value));
    // The layout of a TF32 register is not promised, beyond that it is an f32 of fewer digits.
    if (keepsF32)
      operand.low.push_back(round(value - (operand.high.back() & ~0x1fff).bitsAs(code.f32)));
  }
  return operand;
}

void Multiplier::accumulate(Regs &sums, int fragment, const Operand &a, const Operand &b,
                            bool isMirrored) const {
  auto own = llvm::MutableArrayRef(sums).slice(fragment * kFragmentValues, kFragmentValues);
  if (!keepsF32) {
    llvm::copy(code.multiplyFragments(a.high, b.high, Regs(own)), own.begin());
    return;
  }
  // Tensor cores round their sums toward zero, which would build up along a row. So they sum only
  // one fragment, with the small terms first.
  Regs part(kFragmentValues, 0.0);
  for (bool takesLowOfA : {!isMirrored, isMirrored})
    part = code.multiplyFragments(takesLowOfA ? a.low : a.high, takesLowOfA ? b.high : b.low, part);
  for (auto [sum, term] : llvm::zip_equal(own, code.multiplyFragments(a.high, b.high, part)))
    sum = sum + term;
}

Regs Multiplier::dotRows(const Tile &own, const Tile &other, bool isMirrored) const {
  Array left = own.elements + ((firstRow + g) * own.stride + t);
  Array right = other.elements + (g * other.stride + t);
  return code.loop(0, own.width, kFragmentColumns, zeros(other.rows), [&](const Reg &k, Regs sums) {
    Array a = left + k;
    Operand ofOwn =
        split({a.load(0), a.load(8 * own.stride), a.load(4), a.load(8 * own.stride + 4)});
    for (int fragment = 0; fragment < other.rows / kFragmentColumns; ++fragment) {
      Array b = right + k + fragment * kFragmentColumns * other.stride;
      accumulate(sums, fragment, ofOwn, split({b.load(0), b.load(4)}), isMirrored);
    }
    return sums;
  });
}

/// A sum does not care in which order it meets the rows. Taking rows 2t and 2t + 1 for depths t and
/// t + 4 makes the results of one product the left operand of the next, just as they lie.
Regs Multiplier::addWeightedRows(Regs sums, const Regs &weights, const Tile &other) const {
  Array right = other.elements + (t * 2 * other.stride + g);
  for (int depth = 0; depth < other.rows / kFragmentColumns; ++depth) {
    const Reg *w = &weights[depth * kFragmentValues];
    Operand a = split({w[0], w[2], w[1], w[3]});
    for (int fragment = 0; fragment < other.width / kFragmentColumns; ++fragment) {
      Array b = right + (depth * other.stride + fragment) * kFragmentColumns;
      accumulate(sums, fragment, a, split({b.load(0), b.load(other.stride)}), false);
    }
  }
  return sums;
}

void Multiplier::store(const Regs &values, const HeadMatrix &target, const Reg &first) const {
  for (int half : {0, 1}) {
    Reg row = first + rowOf(2 * half);
    code.when(row < target.rows, [&] {
      for (auto [position, value] : llvm::enumerate(values))
        if (Reg column = columnOf(position); halfOf(position) == half)
          code.when(column < target.width,
                    [&] { target.elements.storeF32(target.offsetOf(row, column), value); });
    });
  }
}

} // namespace neb::cuda
