// What each tensor of a graph was computed from.
#pragma once

#include "ir/Ops.h"

namespace neb {

/// Some inputs of a graph, of which one stands for all that the same clouds may hold.
using RawInputs = llvm::SmallVector<InputOp, 1>;
void addRawInputs(RawInputs &inputs, llvm::ArrayRef<InputOp> more);

struct Origin {
  bool data = false;    ///< It depends on the data's inputs or labels; masks do not count.
  bool learned = false; ///< It depends on a parameter.
  /// It holds data of these that has not passed through a parameter.
  RawInputs rawInputs;

  bool isRaw() const { return !rawInputs.empty(); }
};

/// Follows values through stages and transfers. It knows only the values that existed when it was
/// made; any other has no origin.
class Provenance {
public:
  Provenance(GraphOp graph, const mlir::SymbolTable &symbols);

  Origin operator[](mlir::Value value) const { return origins.lookup(value); }

private:
  void visit(mlir::Block &block, const mlir::SymbolTable &symbols);
  Origin combine(mlir::Operation *op) const;

  llvm::DenseMap<mlir::Value, Origin> origins;
};

} // namespace neb
