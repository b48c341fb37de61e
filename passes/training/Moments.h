// How an optimizer keeps a running mean for each element of a weight: in f32, or in a byte.
#pragma once

#include "ir/Builder.h"

namespace neb {

/// Moments in 8 bits have one f32 scale for each so many elements.
constexpr int64_t kMomentBlock = 128;

/// One state of a weight. It declares its variables, and is read and then written once.
class Moment {
public:
  enum class Form { Exact, SignedBytes, SquaredBytes };

  /// Whether 8 bits are worth their error for this weight. They are not for biases and norms.
  static bool suitsBytes(VariableOp weight);

  Moment(Builder &b, mlir::SymbolTable &symbols, VariableOp weight, llvm::StringRef name,
         Form form);

  /// Sets it to `decay * itself + term`, and returns that. In bytes, `term` is [blocks, 128].
  mlir::Value advance(double decay, mlir::Value term);

private:
  mlir::Value read(llvm::ArrayRef<int64_t> shape);
  void write(mlir::Value value);

  Builder &b;
  Form form;
  VariableOp values, scales;
};

} // namespace neb
