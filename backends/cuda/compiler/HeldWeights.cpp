// A product with a weight that is held in 16, 8 or 4 bits. cuBLAS takes two factors of one type, so
// a kernel widens some of the weight's columns into the workspace, cuBLAS multiplies by those, and
// so on. Each tile gives its own columns of the result, so no sum is cut.
#include "backends/cuda/compiler/StepWriter.h"
#include "support/Packed.h"

namespace neb::cuda {
namespace {

/// Large enough for a full-speed product, and small beside a layer's activations.
constexpr int64_t kMostTileValues = int64_t{1} << 24;

/// The value at `index` of the whole weight, in the order in which it is stored.
Reg loadPacked(Code &code, const View &weight, int bits, const Reg &index) {
  Array block = code.buffer(weight.place, weight.element) + index / kBlockValues * blockBytes(bits);
  auto byteAt = [&](const Reg &offset) { return block.load(offset).zeroExtended(code.i32); };
  Reg scale = (byteAt(0) << 16 | byteAt(1) << 24).bitsAs(code.f32), within = index % kBlockValues;
  if (bits == 8)
    return block.load(within + kScaleBytes).to(code.f32) * scale;
  Reg pair = byteAt(within % (kBlockValues / 2) + kScaleBytes);
  return (select(within < kBlockValues / 2, pair & 15, pair >> 4) - 8).to(code.f32) * scale;
}

} // namespace

void writeHeldProduct(StepWriter &step, const Operands &operands, int packedBits, bool accumulate) {
  const View &lhs = operands.inputs[0], &weight = operands.inputs[1];
  int64_t depth = weight.shape[0], columns = weight.shape[1];
  int64_t tiles = std::max<int64_t>(2, divideUp(depth * columns, kMostTileValues));
  int64_t width = std::min(columns, roundUp(divideUp(columns, tiles), kBlockValues));
  // A tile lies as the weight does, so that neighbouring threads read and write neighbours.
  bool isByColumn = weight.strides[1] != 1;
  View memory = step.temporary(lhs.element, {depth * width});

  for (int64_t first = 0; first < columns; first += width) {
    int64_t count = std::min(width, columns - first);
    step.launchEach("widen", depth * count, [&](Code &code, const Reg &own) {
      Reg index = code.parameter(first * weight.strides[1], code.i64);
      if (isByColumn) {
        index = index + own;
      } else {
        Reg length = code.parameter(count, code.i64);
        index = index + own / length * code.parameter(columns, code.i64) + own % length;
      }
      Reg value = packedBits ? loadPacked(code, weight, packedBits, index)
                             : code.buffer(weight.place, weight.element).load(index);
      mlir::Type from = packedBits ? code.f32 : weight.element;
      code.buffer(memory.place, lhs.element)
          .store(own, code.map(fusion::Movement::Convert, {value}, from, lhs.element));
    });
    View tile = {
        memory.place, lhs.element, {depth, count}, isByColumn ? Shape{1, depth} : Shape{count, 1}};
    View result = operands.outputs[0];
    result.shape[1] = count;
    result.place.offsetBytes += first * fusion::byteWidth(result.element);
    step.multiply(lhs, tile, result, accumulate);
  }
}

} // namespace neb::cuda
