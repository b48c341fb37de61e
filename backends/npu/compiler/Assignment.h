// Decides which ops of a stage the NPU runs, and which its host.
#pragma once

#include "backends/npu/compiler/Gradients.h"

namespace neb::npu {

/// Why an op runs on the host.
enum class HostWork {
  None,
  Update,
  Sums,
  Lookup,
  Integers,
  Codec,
  Svd,
  Experts,
  LinearAttention,
  Loss,
  Inexact,
  Leftover
};

/// In the words of the plan.
llvm::StringRef describe(HostWork work);

/// A stage runs in turns. The host takes the even ones, and each odd one is a graph for the NPU.
/// As a rule there are three: the host prepares, one graph does the arithmetic, the host finishes.
class Assignment {
public:
  /// Works on a copy of `stage`, which must be in its module.
  explicit Assignment(StageOp stage);

  mlir::Block &body() const { return *copy.get().getBody(); }
  const Gradients &gradients() const { return *found; }

  /// Whether `op` costs nothing, so that each turn that needs it has its own copy.
  bool isRepeated(mlir::Operation *op) const { return repeated.contains(op); }
  /// For any other op.
  int turnOf(mlir::Operation *op) const { return turns.at(op); }
  HostWork workOf(mlir::Operation *op) const { return works.lookup(op); }
  /// The host's last turn, which stores to variables.
  int lastTurn() const { return last; }

private:
  void findRepeated();
  void findHostWork(StageOp original);
  void findLoss();
  void takeTurns();
  /// The op that a value comes from, through repeated ones. Null for an operand of the stage.
  mlir::Operation *sourceOf(mlir::Value value) const;

  mlir::OwningOpRef<StageOp> copy;
  std::optional<Gradients> found;
  llvm::DenseSet<mlir::Operation *> repeated;
  llvm::DenseMap<mlir::Operation *, HostWork> works;
  llvm::DenseMap<mlir::Operation *, int> turns;
  int last = 0;
};

} // namespace neb::npu
