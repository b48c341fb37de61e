// What a handler sees of one ONNX node: its inputs as IR values, and its attributes.
#pragma once

#include "frontends/onnx/Shapes.h"
#include "ir/Builder.h"
#include "ir/semantics/Tensor.h"

#include <llvm/ADT/StringSet.h>

// Handlers need no Protobuf, which would double their compile time.
namespace onnx {
class AttributeProto;
class GraphProto;
} // namespace onnx

namespace neb::onnx_import {

class GraphImporter;

using Values = llvm::SmallVector<mlir::Value, 2>;
using Attributes = std::map<std::string, const onnx::AttributeProto *, std::less<>>;

/// What an ONNX name stands for: a tensor, a sequence of them, or nothing if it is left out.
struct Binding {
  mlir::Value tensor;
  std::optional<Values> sequence;
};

/// A handler's results, in the order of the operator's outputs. Those at the end that the node
/// does not ask for may be left out.
struct Outputs {
  Outputs() = default;
  template <typename T>
    requires std::is_convertible_v<T, mlir::Value>
  Outputs(T tensor) : bindings{{tensor}} {}
  Outputs(const Values &tensors) {
    for (mlir::Value tensor : tensors)
      bindings.push_back({tensor});
  }
  Outputs(llvm::SmallVector<Binding, 1> bindings) : bindings(std::move(bindings)) {}

  static Outputs sequence(Values tensors) { return {{Binding{{}, std::move(tensors)}}}; }

  llvm::SmallVector<Binding, 1> bindings;
};

class Node {
public:
  Node(GraphImporter &importer, llvm::SmallVector<Binding> inputs, Attributes attributes,
       llvm::SmallVector<bool> wanted)
      : importer(importer), bindings(std::move(inputs)), attributes(std::move(attributes)),
        wanted(std::move(wanted)) {}

  /// Null for an optional input that is left out.
  mlir::Value input(size_t index) const {
    return index < bindings.size() ? bindings[index].tensor : nullptr;
  }
  Values inputs() const;
  const Binding &binding(size_t index) const { return bindings[index]; }

  /// How many nodes came before it. That is the same in every bucket.
  int64_t index() const;
  size_t outputCount() const { return wanted.size(); }
  bool wantsOutput(size_t index) const { return index < wanted.size() && wanted[index]; }

  /// The elements of `value` if the shapes alone decide them, and otherwise null.
  const Tensor *findConstant(mlir::Value value) const;
  /// The values of an input that must be constant.
  Result<const Tensor *> constant(size_t index) const;
  Result<Shape> integers(size_t index) const;
  Result<int64_t> integer(size_t index) const;
  Result<double> number(size_t index) const;

  /// An attribute of the wrong type counts as absent, and `checkAttributes` reports it.
  std::optional<int64_t> intAttribute(llvm::StringRef name);
  std::optional<Shape> intsAttribute(llvm::StringRef name);
  std::optional<double> floatAttribute(llvm::StringRef name);
  std::optional<llvm::SmallVector<float>> floatsAttribute(llvm::StringRef name);
  std::optional<std::string> stringAttribute(llvm::StringRef name);
  bool flag(llvm::StringRef name, bool byDefault = false) {
    return intAttribute(name).value_or(byDefault) != 0;
  }
  /// The attribute `axis`, counted from the start of `value`'s axes.
  Result<int64_t> axisOf(mlir::Value value, int64_t byDefault) {
    return resolveAxis(intAttribute("axis").value_or(byDefault), rankOf(value));
  }
  /// A list that older opsets give as an attribute and newer ones as a constant input.
  Result<std::optional<Shape>> listAttributeOrInput(llvm::StringRef name, size_t index);
  /// These are null if the attribute is absent.
  Result<mlir::DenseElementsAttr> tensorAttribute(llvm::StringRef name);
  Result<mlir::Type> typeAttribute(llvm::StringRef name);
  /// Accepts an attribute that makes no difference to the supported types.
  void ignoreAttribute(llvm::StringRef name) { readAttributes.insert(name); }

  /// Imports the graph that the attribute `name` holds, in place.
  Result<Outputs> inlineGraph(llvm::StringRef name);
  /// `input` with training's dropout applied, if this graph has any.
  mlir::Value dropout(Builder &b, mlir::Value tensor, double rate) const;
  /// Uniform draws between 0 and 1, both excluded, from the stream of the attribute `seed` or else
  /// from this node's own.
  mlir::Value drawUniform(Builder &b, Sizes shape);
  /// The row that gets no gradient, if `table` is an embedding with one.
  std::optional<int64_t> paddingRow(mlir::Value table) const;

  /// Checks the inputs against an `Operator::signature`.
  Status checkInputs(llvm::StringRef signature) const;
  /// Refuses an attribute that the handler has not read, since it may change the result.
  Status checkAttributes() const;

private:
  const onnx::AttributeProto *readAttribute(llvm::StringRef name, int type);

  GraphImporter &importer;
  llvm::SmallVector<Binding> bindings;
  Attributes attributes;
  llvm::SmallVector<bool> wanted;
  llvm::StringSet<> readAttributes;
};

/// A constant vector of i64.
mlir::Value integerConstant(Builder &b, Sizes values);

} // namespace neb::onnx_import
