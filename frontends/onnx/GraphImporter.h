// Walks a model's nodes for one bucket, inlining functions and branches.
#pragma once

#include "frontends/onnx/Initializers.h"
#include "frontends/onnx/Node.h"
#include "frontends/onnx/Nodes.h"
#include "ir/semantics/Evaluate.h"

namespace neb::onnx_import {

class GraphImporter {
public:
  /// Ops go to the end of `graph`, which must be empty.
  GraphImporter(const ModelFile &file, const Initializers &initializers,
                const OnnxImportOptions &options, GraphOp graph);

  Status run(llvm::ArrayRef<OnnxPort> inputs, llvm::ArrayRef<std::string> outputs);

  /// What `Node` offers to handlers.
  mlir::MLIRContext *context() const { return ops.getContext(); }
  int64_t currentNode() const { return nodeIndex; }
  bool isConstant(mlir::Value value) { return evaluator.isConstant(value); }
  /// Null unless `value` is a constant, and all that it is made from is small enough to compute.
  const Tensor *evaluate(mlir::Value value);
  Result<mlir::DenseElementsAttr> load(const onnx::TensorProto &proto) const;
  Result<Outputs> inlineSubgraph(const onnx::GraphProto &subgraph);
  /// These draw for each row of `like`, whose leading axes they share.
  mlir::Value dropout(Builder &b, mlir::Value input, double rate, mlir::Value like);
  mlir::Value drawUniform(Builder &b, Sizes shape, std::optional<float> seed, mlir::Value like);
  std::optional<int64_t> paddingRow(mlir::Value table) const;

private:
  /// The names that the model's graph, a branch or a function's body can see.
  struct Scope {
    llvm::StringMap<Binding> names;
    /// Null for the model's graph and for a function, which sees only its arguments.
    Scope *outer = nullptr;
    int64_t opset = 0;
    /// What the call of the enclosing function gives to attribute references.
    Attributes callAttributes;
    /// The calls that led here, which prefix the names of nodes.
    std::string path;
    int depth = 0;
  };

  Status importInput(const OnnxPort &port);
  Result<Binding> importInitializer(llvm::StringRef name);
  Result<Binding> lookUp(const std::string &name);

  Result<Outputs> importBody(Scope &inner, const NodeList &nodes,
                             llvm::ArrayRef<std::string> outputs);
  Status importNode(const onnx::NodeProto &proto);
  Attributes resolveAttributes(const onnx::NodeProto &proto) const;
  Result<Outputs> callHandler(const onnx::NodeProto &proto, llvm::SmallVector<Binding> inputs);
  Result<Outputs> callFunction(const onnx::NodeProto &call, const onnx::FunctionProto &function,
                               llvm::ArrayRef<Binding> inputs);

  mlir::Location locate(const llvm::Twine &name) const;

  const ModelFile &file;
  const Initializers &initializers;
  const OnnxImportOptions &options;
  Functions functions;
  GraphOp graph;
  mlir::OpBuilder ops;
  ConstantEvaluator evaluator;
  llvm::DenseSet<mlir::Value> evaluated;
  Scope modelScope;
  Scope *scope = &modelScope;
  /// How many nodes came before the current one. It is the same in every bucket.
  int64_t nodeIndex = 0;
};

/// The shape of an input in the bucket that `options` describes.
Result<Shape> resolveShape(const OnnxPort &input, const OnnxImportOptions &options);

} // namespace neb::onnx_import
