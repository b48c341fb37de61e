#include "frontends/onnx/Node.h"

#include "frontends/onnx/GraphImporter.h"

#include <llvm/ADT/StringExtras.h>

using namespace mlir;

namespace neb::onnx_import {
namespace {

using onnx::AttributeProto;

std::string typeName(Type element) {
  if (element.isFloat())
    return "float";
  return element.isInteger(1) ? "bool" : fmt::format("int{}", element.getIntOrFloatBitWidth());
}

/// What a letter of a signature asks for, or null if `element` is that.
const char *findUnmetNeed(char letter, Type element) {
  switch (llvm::toLower(letter)) {
  case 'n':
    return element.isInteger(1) ? "numbers" : nullptr;
  case 'f':
    return element.isFloat() ? nullptr : "floats";
  case 'z':
    return element.isFloat() || element.isInteger(1) ? "integers" : nullptr;
  case 'i':
    return element.isInteger(32) || element.isInteger(64) ? nullptr : "int32 or int64";
  case 'b':
    return element.isInteger(1) ? nullptr : "booleans";
  default:
    return nullptr;
  }
}

} // namespace

int64_t Node::index() const { return importer.currentNode(); }

Values Node::inputs() const {
  return llvm::map_to_vector<2>(bindings, [](const Binding &binding) { return binding.tensor; });
}

const Tensor *Node::findConstant(Value value) const { return importer.evaluate(value); }

Result<const Tensor *> Node::constant(size_t index) const {
  if (const Tensor *elements = findConstant(input(index)))
    return elements;
  if (importer.isConstant(input(index)))
    return badInput("input {} is too large to compute at compile time", index);
  return badInput("input {} must be constant once the shapes are known; one that depends on the "
                  "data or the weights is not supported",
                  index);
}

Result<Shape> Node::integers(size_t index) const {
  if (isFloat(input(index)))
    return badInput("input {} must hold integers, not floats", index);
  return constant(index).map([](const Tensor *value) { return Shape(Sizes(value->integers)); });
}

Result<int64_t> Node::integer(size_t index) const {
  if (sizeOf(input(index)) != 1)
    return badInput("input {} must hold one value, not {}", index, sizeOf(input(index)));
  return integers(index).map([](const Shape &values) { return values.front(); });
}

Result<double> Node::number(size_t index) const {
  if (!isFloat(input(index)) || sizeOf(input(index)) != 1)
    return integer(index);
  return constant(index).map([](const Tensor *value) { return value->number(0); });
}

const AttributeProto *Node::readAttribute(StringRef name, int type) {
  auto found = attributes.find(name);
  if (found == attributes.end() || found->second->type() != type)
    return nullptr;
  readAttributes.insert(name);
  return found->second;
}

std::optional<int64_t> Node::intAttribute(StringRef name) {
  const AttributeProto *attribute = readAttribute(name, AttributeProto::INT);
  return attribute ? std::optional(attribute->i()) : std::nullopt;
}

std::optional<Shape> Node::intsAttribute(StringRef name) {
  const AttributeProto *attribute = readAttribute(name, AttributeProto::INTS);
  return attribute ? std::optional(llvm::to_vector<4>(attribute->ints())) : std::nullopt;
}

std::optional<double> Node::floatAttribute(StringRef name) {
  const AttributeProto *attribute = readAttribute(name, AttributeProto::FLOAT);
  return attribute ? std::optional<double>(attribute->f()) : std::nullopt;
}

std::optional<SmallVector<float>> Node::floatsAttribute(StringRef name) {
  const AttributeProto *attribute = readAttribute(name, AttributeProto::FLOATS);
  return attribute ? std::optional(llvm::to_vector(attribute->floats())) : std::nullopt;
}

std::optional<std::string> Node::stringAttribute(StringRef name) {
  const AttributeProto *attribute = readAttribute(name, AttributeProto::STRING);
  return attribute ? std::optional(attribute->s()) : std::nullopt;
}

Result<std::optional<Shape>> Node::listAttributeOrInput(StringRef name, size_t index) {
  if (!input(index))
    return intsAttribute(name);
  return integers(index);
}

Result<DenseElementsAttr> Node::tensorAttribute(StringRef name) {
  const AttributeProto *attribute = readAttribute(name, AttributeProto::TENSOR);
  return attribute ? importer.load(attribute->t()) : DenseElementsAttr();
}

Result<Type> Node::typeAttribute(StringRef name) {
  std::optional<int64_t> type = intAttribute(name);
  if (!type)
    return Type();
  NEB_ASSIGN(DType dtype, importDType(*type));
  return importElementType(dtype, importer.context());
}

Result<Outputs> Node::inlineGraph(StringRef name) {
  const AttributeProto *attribute = readAttribute(name, AttributeProto::GRAPH);
  if (!attribute)
    return badInput("the attribute {} is missing", name.str());
  return importer.inlineSubgraph(attribute->g());
}

Value Node::dropout(Builder &b, Value tensor, double rate) const {
  return importer.dropout(b, tensor, rate, input(0));
}

Value Node::drawUniform(Builder &b, Sizes shape) {
  return importer.drawUniform(b, shape, floatAttribute("seed"), input(0));
}

std::optional<int64_t> Node::paddingRow(Value table) const { return importer.paddingRow(table); }

Status Node::checkInputs(StringRef signature) const {
  bool repeats = signature.consume_back("*");
  auto [required, optional] = signature.split('?');
  std::string letters = (required + optional).str();
  if (!repeats && bindings.size() > letters.size())
    return badInput("{} inputs are not supported; the most is {}", bindings.size(), letters.size());

  Type shared;
  for (size_t index = 0; index < std::max(bindings.size(), required.size()); ++index) {
    char letter = letters[std::min(index, letters.size() - 1)];
    bool isSequence = index < bindings.size() && bindings[index].sequence;
    if (!input(index) && !isSequence) {
      if (index < required.size() || repeats)
        return badInput("input {} is missing", index);
      continue;
    }
    if (isSequence != (letter == 's'))
      return badInput("input {} must be a {}", index, isSequence ? "tensor" : "sequence");
    if (isSequence)
      continue;
    Type element = elementTypeOf(input(index));
    if (const char *need = findUnmetNeed(letter, element))
      return badInput("input {} of type {} is not supported; it must hold {}", index,
                      typeName(element), need);
    if (llvm::isUpper(letter) && shared && element != shared)
      return badInput("input {} is {} where an earlier one is {}", index, typeName(element),
                      typeName(shared));
    if (llvm::isUpper(letter))
      shared = element;
  }
  return {};
}

Status Node::checkAttributes() const {
  for (const auto &[name, attribute] : attributes)
    if (!readAttributes.contains(name))
      return badInput("the attribute {} of type {} is not supported", name,
                      StringRef(AttributeProto::AttributeType_Name(attribute->type())).lower());
  return {};
}

Value integerConstant(Builder &b, Sizes values) {
  return b.constant(b.ops.getI64TensorAttr(values));
}

} // namespace neb::onnx_import
