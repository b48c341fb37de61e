// The reference backend: runs IR as it stands, at any point of the pipeline and with every cloud
// in one process. The other backends and the passes are tested against it.
#pragma once

#include "ir/Ops.h"
#include "ir/semantics/Evaluate.h"

namespace neb {

using NamedTensors = std::map<std::string, Tensor, std::less<>>;

class Interpreter {
public:
  /// Runs a graph, with or without stages, and returns its outputs.
  Result<NamedTensors> run(GraphOp graph, const NamedTensors &inputs);
  /// Runs one stage and returns its results.
  Result<Tensors> run(StageOp stage, llvm::ArrayRef<Tensor> arguments);

  /// The variables by name. One that is absent counts as zeros.
  NamedTensors variables;

private:
  using Values = llvm::DenseMap<mlir::Value, std::unique_ptr<Tensor>>;

  Status step(mlir::Operation *op, Values &values);
  Result<Tensors> compute(mlir::Operation *op, llvm::ArrayRef<const Tensor *> operands);
  Tensor &variable(llvm::StringRef name, mlir::Type type);
};

} // namespace neb
