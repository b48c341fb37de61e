// Collects the kernel launches and matrix products of one step.
#pragma once

#include "backends/cuda/Program.h"
#include "backends/cuda/compiler/Module.h"
#include "backends/fusion/Kernel.h"
#include "support/Precision.h"

namespace neb::cuda {

/// A tensor in memory. Its place is that of its first element.
struct View {
  fusion::Place place;
  mlir::Type element;
  Shape shape;
  Shape strides;

  /// With the last two axes swapped.
  View transposed() const {
    View view = *this;
    for (Shape *sizes : {&view.shape, &view.strides})
      std::swap(sizes->back(), (*sizes)[sizes->size() - 2]);
    return view;
  }
  /// Those `count` indices of `axis` from `first`.
  View part(size_t axis, int64_t first, int64_t count) const {
    View view = *this;
    view.shape[axis] = count;
    view.place.offsetBytes += first * strides[axis] * fusion::byteWidth(element);
    return view;
  }
  int64_t elements() const { return fusion::product(shape); }
};

/// A `fusion::Call` with its memory.
struct Operands {
  llvm::SmallVector<View> inputs;
  llvm::SmallVector<View> outputs;
};

/// The commands run one after another, in the order in which they are added.
class StepWriter {
public:
  /// Enough to hide latency, and few enough that the last blocks of a grid leave little idle.
  static constexpr int kUsualThreads = 256;

  virtual ~StepWriter() = default;

  virtual void launch(llvm::StringRef kind, int64_t blocks, int threads,
                      llvm::function_ref<void(Code &)> write) = 0;
  /// `result` = `lhs` x `rhs` over their last two axes, or `result` += that.
  virtual void multiply(const View &lhs, const View &rhs, const View &result, bool accumulate) = 0;
  /// A dense tensor that lives until the step ends.
  virtual View temporary(mlir::Type element, fusion::Sizes shape) = 0;
  /// Says how much the last launch reads from the card's memory and writes to it.
  virtual void countBytes(int64_t bytes) = 0;

  /// Adds what each function adds, as a `format::Choice` between them. Their temporaries overlap.
  virtual void choose(const Operands &operands, llvm::function_ref<void()> byDnn,
                      llvm::function_ref<void()> byOwnKernels) = 0;
  /// Only within `byDnn`, and with one form there.
  virtual void callDnn(const format::AttentionForm &form, llvm::ArrayRef<View> tensors,
                       const View &workspace) = 0;

  /// Runs `write` for each index below `count`, in a thread of its own.
  void launchEach(llvm::StringRef kind, int64_t count,
                  llvm::function_ref<void(Code &, Reg)> write) {
    launch(kind, divideUp(count, kUsualThreads), kUsualThreads, [&](Code &code) {
      Reg index = code.globalThread(code.i64);
      code.when(index < code.parameter(count, code.i64), [&] { write(code, index); });
    });
  }
};

void writeFused(StepWriter &step, fusion::Kernel kernel);
/// `packedBits` is that of `fusion::Call`.
void writeHeldProduct(StepWriter &step, const Operands &operands, int packedBits, bool accumulate);
/// So many values from `index` of a whole packed weight, in the order in which it is stored.
constexpr int kPackedShare = 8;
Regs loadPacked(Code &code, const View &weight, int bits, const Reg &index);

/// `keepsF32` is as for `Multiplier`.
void writeRouted(StepWriter &step, const Operands &operands, int packedBits, bool accumulate,
                 bool keepsF32);

/// A key is an index above its position, so keys differ, and sorting them brings equal indices
/// together in their order. `keys` holds the indices at first.
View writeSortedKeys(StepWriter &step, View keys);
constexpr int kPositionBits = 32;
inline Reg indexOf(const Reg &key) { return key >> kPositionBits; }
inline Reg positionOf(const Reg &key) { return key & ((int64_t{1} << kPositionBits) - 1); }

void writeMatrixScan(StepWriter &step, MatrixScanOp op, const Operands &operands);
void writeScatter(StepWriter &step, ScatterOp op, const Operands &operands);
void writeCumsum(StepWriter &step, CumsumOp op, const Operands &operands);
void writeSvd(StepWriter &step, const Operands &operands);

} // namespace neb::cuda
