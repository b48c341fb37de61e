// A product with a weight that is held in 16, 8 or 4 bits. cuBLAS takes two factors of one type, so
// a kernel widens some of the weight's columns into the workspace, cuBLAS multiplies by those, and
// so on. Each tile gives its own columns of the result, so no sum is cut.
#include "backends/cuda/compiler/StepWriter.h"
#include "support/Packed.h"

namespace neb::cuda {

/// A block's bytes come in pairs, so that is how they are read.
Regs loadPacked(Code &code, const View &weight, int bits, const Reg &index) {
  mlir::Type pair = mlir::IntegerType::get(code.i32.getContext(), 16);
  Array block = code.buffer(weight.place, pair) + index / kBlockValues * (blockBytes(bits) / 2);
  Reg scale = (block.load(0).zeroExtended(code.i32) << 16).bitsAs(code.f32);
  Reg within = (index % kBlockValues).to(code.i32), half = within / (kBlockValues / 2);
  Array codes = block + ((bits == 8 ? within : within % (kBlockValues / 2)) + kScaleBytes) / 2;
  Regs values;
  for (int i = 0; i < kPackedShare; ++i) {
    Reg byte = codes.load(i / 2).zeroExtended(code.i32) >> 8 * (i % 2);
    Reg value = bits == 8 ? ((byte & 255) ^ 128) - 128 : (byte >> half * 4 & 15) - 8;
    values.push_back(value.to(code.f32) * scale);
  }
  return values;
}

void writeHeldProduct(StepWriter &step, const Operands &operands, int packedBits, bool accumulate) {
  const View &lhs = operands.inputs[0], &weight = operands.inputs[1];
  int64_t depth = weight.shape[0], columns = weight.shape[1];
  int64_t wideBytes = fusion::byteWidth(lhs.element);
  int64_t tiles =
      std::max<int64_t>(2, divideUp(depth * columns * wideBytes, Tuning::current().widenedBytes));
  int64_t width = std::min(columns, roundUp(divideUp(columns, tiles), kBlockValues));
  // A tile lies as the weight does, so that neighbouring threads read and write neighbours.
  bool isByColumn = weight.strides[1] != 1;
  // The neighbours that a thread widens make one store of bf16.
  int share = (isByColumn ? depth : columns) % kPackedShare == 0 ? kPackedShare : 1;
  View memory = step.temporary(lhs.element, {depth * width});

  for (int64_t first = 0; first < columns; first += width) {
    int64_t count = std::min(width, columns - first);
    step.launchEach("widen", depth * count / share, [&](Code &code, const Reg &thread) {
      Reg own = thread * share, index = code.parameter(first * weight.strides[1], code.i64);
      if (isByColumn) {
        index = index + own;
      } else {
        // A tile has under 2^31 values, and a division of 64 bits is slow.
        Reg length = code.parameter(count, code.i32), at = own.to(code.i32);
        index = index + (at / length).to(code.i64) * code.parameter(columns, code.i64) +
                (at % length).to(code.i64);
      }
      Regs values;
      if (packedBits) {
        values = loadPacked(code, weight, packedBits, index);
      } else {
        Array held = code.buffer(weight.place, weight.element) + index;
        for (int i = 0; i < share; ++i)
          values.push_back(held.loadF32(i));
      }
      Array target = code.buffer(memory.place, lhs.element) + own;
      for (int i = 0; i < share; ++i)
        target.storeF32(
            i, values[i],
            static_cast<int>(llvm::MinAlign(share > 1 ? 16 : wideBytes, i * wideBytes)));
    });
    step.countBytes(depth * count * wideBytes +
                    (packedBits ? packedBytes(depth * count, packedBits) : 2 * depth * count));
    View tile = {
        memory.place, lhs.element, {depth, count}, isByColumn ? Shape{1, depth} : Shape{count, 1}};
    step.multiply(lhs, tile, operands.outputs[0].part(1, first, count), accumulate);
  }
}

} // namespace neb::cuda
