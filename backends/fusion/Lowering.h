// Turns a stage into a `Graph`. Lowering.cpp holds the ops that become kernels, and LowerCalls.cpp
// those that become calls and the stores to variables.
#pragma once

#include "backends/fusion/Constants.h"
#include "backends/fusion/Graph.h"

namespace neb::fusion {

/// What a backend's calls can do, or want, beyond what all do.
struct CallAbilities {
  /// Products of bf16 can write bf16, and attention has every form of its ops.
  bool roundsResults = false;
  int64_t rowAlignment = 1; ///< As in `Traits`.
};

class Lowering {
public:
  Lowering(Graph &graph, ConstantPool &constants, CallAbilities abilities)
      : graph(graph), constants(constants), abilities(abilities) {}

  /// Replaces the stage's composites by primitives on the way. The calls point into the stage.
  void lowerStage(StageOp stage);

private:
  void lowerOp(mlir::Operation *op);
  bool takesPartInLoss(mlir::Operation *op);
  bool reuseLossPart(mlir::Operation *part);
  Tensor lowerPrimitive(mlir::Operation *op);
  Tensor lowerEmptyOperands(mlir::Operation *op);
  Tensor constant(mlir::DenseElementsAttr elements);
  Tensor map(Function function, mlir::Operation *op);
  Tensor convert(ConvertOp op);
  Tensor power(BinaryOp op);
  Tensor rotary(RotaryOp op);
  Tensor computedAgain(const Tensor &view);
  Tensor insert(const Tensor &base, const Tensor &piece, int64_t axis, int64_t start);
  Tensor pad(PadOp op);
  Tensor concat(ConcatOp op);
  Tensor boundedIndices(mlir::Value indices, int64_t size);
  Tensor gather(GatherOp op);
  Tensor reduce(ReduceKind kind, const Tensor &input, Shape axes);
  Tensor reduceOuterAxis(ReduceKind kind, const Tensor &input, int64_t axis);
  void yield(mlir::Value value, uint32_t index);

  void lowerCall(mlir::Operation *op);
  Call matmulCall(MatmulOp op);
  Call routedCall(mlir::Operation *op);
  Call attentionCall(mlir::Operation *op);
  Tensor dense(const Tensor &tensor);
  Tensor matrices(const Tensor &tensor);
  /// Gives the outputs, of which only the layouts are set, their nodes.
  llvm::ArrayRef<Tensor> addCall(Call call, NodeId overwrites = kNoNode);
  void write(NodeId &variable, mlir::Value value);
  void accumulate(NodeId &variable, mlir::Value value);
  bool accumulateInCall(NodeId &variable, mlir::Value value);
  std::optional<Tensor> sumInCall(BinaryOp sum);
  std::optional<Tensor> roundInCall(ConvertOp op);
  Tensor detached(const Tensor &tensor) const;

  Tensor operator[](mlir::Value value) const { return tensors.at(value); }

  Graph &graph;
  ConstantPool &constants;
  CallAbilities abilities;
  llvm::DenseMap<mlir::Value, Tensor> tensors;
  llvm::DenseMap<mlir::Attribute, NodeId> variables;
  /// A copy of each variable that the stage stores to. Most are never read, and fall dead.
  llvm::DenseMap<NodeId, NodeId> snapshots;
  /// The operand of the last cross-entropy, and the ops that have been made of it.
  mlir::Value logits;
  llvm::SmallVector<mlir::Operation *> lossParts;
};

} // namespace neb::fusion
