// One cloud's share of a module whose stages have been outlined.
#pragma once

#include "ir/Ops.h"
#include "runtime/format/Bundle.pb.h"

namespace neb::bundle {

/// The cloud that holds a stage's or a transfer's result, or empty for a graph's input.
llvm::StringRef cloudOf(mlir::Value value);

class CloudProgram {
public:
  CloudProgram(mlir::ModuleOp module, llvm::StringRef cloud);

  /// The stages of all graphs. A stage's position here is its entry in the device's program.
  llvm::ArrayRef<StageOp> stages() const { return ownStages; }
  /// The variables that those stages use, in the module's order.
  llvm::ArrayRef<VariableOp> variables() const { return ownVariables; }

  /// Fills in the variables, graphs and `in_flight` of `bundle`, whose clouds are the module's.
  void describe(proto::Bundle &bundle) const;

  /// Prints a module of this cloud's stages and variables alone. What another cloud computes and
  /// sends here appears as an `unrealized_conversion_cast` of nothing.
  void print(llvm::raw_ostream &stream) const;

private:
  mlir::ModuleOp module;
  llvm::StringRef cloud;
  llvm::SmallVector<StageOp> ownStages;
  llvm::SmallVector<VariableOp> ownVariables;
};

} // namespace neb::bundle
