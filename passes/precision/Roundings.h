// The bf16 forms of a graph's f32 values.
#pragma once

#include "passes/Placement.h"
#include "passes/analysis/Provenance.h"

namespace neb {

/// Whether `value` is a variable, or a view of one.
bool isVariable(mlir::Value value);

class Roundings {
public:
  Roundings(GraphOp graph, const mlir::SymbolTable &symbols)
      : provenance(graph, symbols), ops(graph.getContext()) {}

  /// A value that involves no weight, as of rotary angles, needs all its digits.
  bool isRoundable(mlir::Value value) const {
    return elementTypeOf(value).isF32() && provenance[value].learned;
  }
  bool hasRounding(mlir::Value value) const { return roundings.contains(value); }

  /// Rounds where the value is made, so that later stages keep only the rounded one. A variable is
  /// rounded where `user` stands instead, or each micro-batch would keep a copy of it.
  mlir::Value rounded(mlir::Value value, mlir::Operation *user);
  /// Makes the backward pass read `value` from its rounding. Products do so anyway.
  void saveRounded(mlir::Value value);
  /// Makes every op on its device do so, also through views.
  void keepOnlyRounded(mlir::Value value);

private:
  void readRounded(mlir::OpOperand &use);

  Provenance provenance;
  PlacingBuilder ops;
  llvm::DenseMap<mlir::Value, mlir::Value> roundings;
};

} // namespace neb
