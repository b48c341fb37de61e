// One cloud's share of a module whose stages have been outlined.
#pragma once

#include "ir/Ops.h"
#include "runtime/format/Bundle.pb.h"

namespace neb::bundle {

class CloudProgram {
public:
  CloudProgram(mlir::ModuleOp module, llvm::StringRef cloud);

  llvm::ArrayRef<llvm::StringRef> deviceNames() const { return devices; }

  /// For each device, its stages of all graphs. A stage's position is its entry in that device's
  /// program.
  llvm::ArrayRef<llvm::SmallVector<StageOp>> stages() const { return ownStages; }
  /// The variables that those stages use, in the module's order.
  llvm::SmallVector<VariableOp> variables() const { return variablesOf(ownStages); }

  /// Fills in the variables, graphs and ranks of `bundle`, whose clouds are the module's.
  void describe(proto::Bundle &bundle) const;

  /// Prints a module of this cloud's stages and variables alone. What another cloud computes and
  /// sends here appears as an `unrealized_conversion_cast` of nothing.
  void print(llvm::raw_ostream &stream) const;

private:
  llvm::SmallVector<VariableOp>
  variablesOf(llvm::ArrayRef<llvm::SmallVector<StageOp>> stages) const;

  mlir::ModuleOp module;
  mlir::SymbolTable symbols;
  llvm::SmallVector<llvm::SmallVector<StageOp>> ownStages;
  llvm::SmallVector<llvm::StringRef> devices;
};

} // namespace neb::bundle
