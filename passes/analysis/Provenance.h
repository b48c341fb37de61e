// What each tensor of a graph was computed from.
#pragma once

#include "ir/Ops.h"

namespace neb {

using Inputs = llvm::SmallVector<InputOp, 2>;

/// Each input stands once, and the latest last.
void addInputs(Inputs &inputs, llvm::ArrayRef<InputOp> more);

struct Origin {
  bool data = false;    ///< It depends on the data's inputs or labels; masks do not count.
  bool learned = false; ///< It depends on a parameter.
  /// The inputs that it shows: those that have not passed through a parameter on their way to it.
  Inputs shown;

  /// Those of them that are data, and so may go only where the data may be.
  Inputs rawInputs() const {
    return llvm::filter_to_vector<2>(
        shown, [](InputOp input) { return input.getRole() == InputRole::Data; });
  }
  bool isRaw() const { return !rawInputs().empty(); }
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
