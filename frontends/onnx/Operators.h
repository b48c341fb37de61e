// The table of ONNX operators. Each family of operators has a file in `operators/`.
#pragma once

#include "frontends/onnx/Node.h"

namespace neb::onnx_import {

/// The newest opset whose changes the handlers follow.
constexpr int64_t kNewestOpset = 29;

using Handler = Result<Outputs> (*)(Node &node, Builder &b);

struct Operator {
  llvm::StringLiteral name;
  /// The handler serves this opset and later ones, until another entry of the same name begins.
  int64_t firstOpset;
  /// What the inputs must be, checked before the handler runs. There is a letter for each:
  ///
  ///   T any type    N numbers    F floats    Z integers    (all of these must share one type)
  ///   t any type    n numbers    f floats    i int32 or int64    b booleans    s a sequence
  ///
  /// Inputs after `?` are optional, and `*` repeats the letter before it.
  llvm::StringLiteral signature;
  Handler handler;
  /// What the operator cannot do here, for the page of supported operators.
  llvm::StringLiteral limits = "";
};

struct OperatorFamily {
  llvm::StringLiteral title;
  llvm::ArrayRef<Operator> operators;
};

llvm::ArrayRef<OperatorFamily> operatorFamilies();

/// The entry that serves `name` at `opset`, or null.
const Operator *findOperator(llvm::StringRef name, int64_t opset);

/// Null unless it is one of the functions that Nebula knows by name.
const Operator *findOwnFunction(llvm::StringRef domain, llvm::StringRef name);
constexpr llvm::StringLiteral kWholeBatchFunction = "WholeBatch";

llvm::ArrayRef<Operator> activationOperators();
llvm::ArrayRef<Operator> arithmeticOperators();
llvm::ArrayRef<Operator> attentionOperators();
llvm::ArrayRef<Operator> constantOperators();
llvm::ArrayRef<Operator> controlOperators();
llvm::ArrayRef<Operator> convolutionOperators();
llvm::ArrayRef<Operator> indexingOperators();
llvm::ArrayRef<Operator> lossOperators();
llvm::ArrayRef<Operator> normalizationOperators();
llvm::ArrayRef<Operator> productOperators();
llvm::ArrayRef<Operator> randomOperators();
llvm::ArrayRef<Operator> reductionOperators();
llvm::ArrayRef<Operator> shapeOperators();
llvm::ArrayRef<Operator> slicingOperators();

} // namespace neb::onnx_import
