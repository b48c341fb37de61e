#include "frontends/onnx/GraphImporter.h"

#include "frontends/onnx/Limits.h"
#include "frontends/onnx/Operators.h"
#include "ir/Decompose.h"
#include "ir/RowAxes.h"
#include "support/Random.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/SaveAndRestore.h>

#include <bit>

using namespace mlir;

namespace neb::onnx_import {
namespace {

/// Deeper nesting means a function that calls itself.
constexpr int kDeepestScope = 32;
/// Functions that each call the next twice make a small file stand for billions of nodes.
constexpr int64_t kMostNodes = std::min(kMostComputedElements, int64_t{1} << 20);
static_assert(kMostNodes < kStreamsPerModel);

/// Says which bucket failed, since a constant that fixes a dynamic axis fails in only some.
std::string describeBucket(const OnnxImportOptions &options) {
  SmallVector<std::string> sizes;
  for (const auto &[symbol, size] : options.axisSizes)
    sizes.push_back(fmt::format("{} = {}", symbol, size));
  return sizes.empty() ? "" : "with " + llvm::join(sizes, ", ") + ": ";
}

/// Drops the shape arithmetic, whose results are now in the types.
void eraseUnusedOps(GraphOp graph) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(*graph.getBody())))
    if (isOpTriviallyDead(&op))
      op.erase();
}

} // namespace

Result<Shape> resolveShape(const OnnxPort &input, const OnnxImportOptions &options) {
  Shape shape;
  for (const OnnxAxis &axis : input.shape) {
    auto given = options.axisSizes.find(axis.symbol);
    if (!axis.size && given == options.axisSizes.end())
      return badInput("no size is given for the axis \"{}\" of input \"{}\"", axis.symbol,
                      input.name);
    shape.push_back(axis.size ? *axis.size : given->second);
  }
  if (Status valid = checkShape(shape); !valid)
    return badInput("input \"{}\": {}", input.name, valid.error().message);
  return shape;
}

GraphImporter::GraphImporter(const ModelFile &file, const Initializers &initializers,
                             const OnnxImportOptions &options, GraphOp graph)
    : file(file), initializers(initializers), options(options), functions(file.model()),
      graph(graph), ops(OpBuilder::atBlockEnd(graph.getBody())) {
  modelScope.opset = findStandardOpset(file.model().opset_import()).value_or(kNewestOpset);
}

Status GraphImporter::run(ArrayRef<OnnxPort> inputs, ArrayRef<std::string> outputs) {
  for (const OnnxPort &input : inputs)
    NEB_TRY(importInput(input));
  NEB_ASSIGN(Outputs results, importBody(modelScope, file.graph().node(), outputs));
  for (auto [name, result] : llvm::zip(outputs, results.bindings)) {
    if (!result.tensor)
      return badInput("output \"{}\" is not a tensor, which is not supported", name);
    OutputOp::create(ops, locate(name), name, result.tensor);
  }
  eraseUnusedOps(graph);
  return {};
}

Location GraphImporter::locate(const Twine &name) const {
  return NameLoc::get(StringAttr::get(context(), name));
}

Status GraphImporter::importInput(const OnnxPort &port) {
  Builder b(ops, locate(port.name));
  NEB_ASSIGN(Shape shape, resolveShape(port, options));
  auto type = RankedTensorType::get(shape, importElementType(port.dtype, context()));
  InputRole role = port.isMask() ? InputRole::Mask : InputRole::Data;
  modelScope.names[port.name] = {b.create<InputOp>(type, role, port.name)};
  return {};
}

Result<Binding> GraphImporter::importInitializer(StringRef name) {
  Builder b(ops, locate(name));
  if (const OnnxVariable *variable = initializers.findVariable(name)) {
    Type element = importElementType(variable->spec.dtype, context());
    return Binding{b.create<ReadOp>(RankedTensorType::get(variable->spec.shape, element), name)};
  }
  Result<DenseElementsAttr> elements = initializers.findTensor(name)->load(context());
  if (!elements)
    return badInput("initializer \"{}\": {}", name.str(), elements.error().message);
  return Binding{b.constant(*elements)};
}

Result<Binding> GraphImporter::lookUp(const std::string &name) {
  if (name.empty())
    return Binding();
  for (Scope *visible = scope; visible; visible = visible->outer) {
    if (auto found = visible->names.find(name); found != visible->names.end())
      return found->second;
    // A weight is read where it is first used, which is the order that the partitioner cuts in.
    if (visible == &modelScope && initializers.findTensor(name)) {
      NEB_ASSIGN(Binding binding, importInitializer(name));
      return modelScope.names[name] = binding;
    }
  }
  return badInput("nothing before it defines \"{}\"; nodes must be in topological order", name);
}

Result<Outputs> GraphImporter::importBody(Scope &inner, const NodeList &nodes,
                                          ArrayRef<std::string> outputs) {
  if (inner.depth > kDeepestScope)
    return badInput("functions and branches nest too deeply; recursion is not supported");
  llvm::SaveAndRestore enter(scope, &inner);
  std::vector<const onnx::NodeProto *> needed = findNeededNodes(nodes, outputs);
  NEB_TRY(checkSupported(needed, scope->opset, functions));
  for (const onnx::NodeProto *node : needed)
    if (Status imported = importNode(*node); !imported)
      return badInput("{}node \"{}\" ({}): {}", scope == &modelScope ? describeBucket(options) : "",
                      nodeName(*node), node->op_type(), imported.error().message);

  SmallVector<Binding, 1> results;
  for (const std::string &name : outputs) {
    Result<Binding> result = lookUp(name);
    if (!result)
      return badInput("output \"{}\": {}", name, result.error().message);
    results.push_back(*result);
  }
  return results;
}

Status GraphImporter::importNode(const onnx::NodeProto &proto) {
  if (++nodeIndex > kMostNodes)
    return badInput("the model has more than {} nodes once its functions are inlined", kMostNodes);
  // The `Identity` of a shared initializer that was split gives way to the new variable.
  if (scope == &modelScope && initializers.findVariable(proto.output(0)))
    return {};
  SmallVector<Binding> inputs;
  for (const std::string &name : proto.input()) {
    NEB_ASSIGN(inputs.emplace_back(), lookUp(name));
  }
  const onnx::FunctionProto *function =
      findOwnFunction(proto.domain(), proto.op_type()) ? nullptr : functions.find(proto);
  NEB_ASSIGN(Outputs outputs, function ? callFunction(proto, *function, inputs)
                                       : callHandler(proto, std::move(inputs)));
  for (auto [index, name] : llvm::enumerate(proto.output())) {
    if (name.empty())
      continue;
    if (index >= outputs.bindings.size())
      return badInput("output {} is not supported", index);
    if (Value tensor = outputs.bindings[index].tensor)
      NEB_TRY(checkShape(shapeOf(tensor)));
    scope->names[name] = outputs.bindings[index];
  }
  return {};
}

Attributes GraphImporter::resolveAttributes(const onnx::NodeProto &proto) const {
  Attributes attributes;
  for (const onnx::AttributeProto &attribute : proto.attribute()) {
    auto given = scope->callAttributes.find(attribute.ref_attr_name());
    if (attribute.ref_attr_name().empty())
      attributes[attribute.name()] = &attribute;
    else if (given != scope->callAttributes.end())
      attributes[attribute.name()] = given->second;
  }
  return attributes;
}

Result<Outputs> GraphImporter::callHandler(const onnx::NodeProto &proto,
                                           SmallVector<Binding> inputs) {
  // A sequence passes through `Identity` as a tensor does.
  if (proto.op_type() == "Identity" && inputs.size() == 1 && inputs.front().sequence)
    return Outputs::sequence(*inputs.front().sequence);
  const Operator *own = findOwnFunction(proto.domain(), proto.op_type());
  const Operator &entry = own ? *own : *findOperator(proto.op_type(), scope->opset);
  Node node(*this, std::move(inputs), resolveAttributes(proto),
            llvm::map_to_vector(proto.output(), [](const auto &name) { return !name.empty(); }));
  Builder b(ops, locate(scope->path + nodeName(proto)));
  NEB_TRY(node.checkInputs(entry.signature));
  NEB_ASSIGN(Outputs outputs, entry.handler(node, b));
  NEB_TRY(node.checkAttributes());
  return outputs;
}

Result<Outputs> GraphImporter::callFunction(const onnx::NodeProto &call,
                                            const onnx::FunctionProto &function,
                                            ArrayRef<Binding> inputs) {
  if (std::ssize(inputs) > function.input_size())
    return badInput("it has {} inputs, but the function takes {}", inputs.size(),
                    function.input_size());
  Scope body{.opset = findStandardOpset(function.opset_import()).value_or(scope->opset),
             .callAttributes = resolveAttributes(call),
             .path = scope->path + nodeName(call) + "/",
             .depth = scope->depth + 1};
  std::vector<onnx::AttributeProto> defaults = Functions::defaultAttributes(function);
  for (const onnx::AttributeProto &attribute : defaults)
    body.callAttributes.try_emplace(attribute.name(), &attribute);
  for (auto [index, name] : llvm::enumerate(function.input()))
    body.names[name] = index < inputs.size() ? inputs[index] : Binding();
  return importBody(body, function.node(), llvm::to_vector(function.output()));
}

Result<Outputs> GraphImporter::inlineSubgraph(const onnx::GraphProto &subgraph) {
  Scope branch{.outer = scope,
               .opset = scope->opset,
               .callAttributes = scope->callAttributes,
               .path = scope->path,
               .depth = scope->depth + 1};
  for (const onnx::TensorProto &initializer : subgraph.initializer()) {
    NEB_ASSIGN(DenseElementsAttr elements, load(initializer));
    branch.names[initializer.name()] = {
        Builder(ops, locate(initializer.name())).constant(elements)};
  }
  return importBody(branch, subgraph.node(),
                    llvm::map_to_vector(subgraph.output(), [](auto &port) { return port.name(); }));
}

const Tensor *GraphImporter::evaluate(Value value) {
  if (!isConstant(value))
    return nullptr;
  // Operands go first, so that the evaluator's recursion is one level deep however long the chain.
  for (SmallVector<Value> pending = {value}; !pending.empty();) {
    Value next = pending.back();
    if (llvm::any_of(next.getDefiningOp()->getResults(), [](Value result) {
          return !checkShape(shapeOf(result)) || sizeOf(result) > kMostComputedElements;
        }))
      return nullptr;
    auto operands = next.getDefiningOp()->getOperands();
    auto unknown = llvm::find_if(operands, [&](Value each) { return !evaluated.contains(each); });
    if (unknown != operands.end())
      pending.push_back(*unknown);
    else if (evaluator.get(next))
      evaluated.insert(pending.pop_back_val());
    else
      return nullptr;
  }
  return evaluator.get(value);
}

Result<DenseElementsAttr> GraphImporter::load(const onnx::TensorProto &proto) const {
  NEB_ASSIGN(StoredTensor tensor, StoredTensor::describe(file, proto));
  return tensor.load(context());
}

static KeyedRows keyByRow(GraphOp graph, Sizes sizes, Value like) {
  int64_t rows = graph.getRows();
  std::optional<RowAxis> axis = RowAxis::find(shapeOf(like), RowAxes(graph)[like], rows);
  if (axis && sizes[axis->index] != shapeOf(like)[axis->index])
    axis.reset();
  return {sizes, axis, rows};
}

Value GraphImporter::dropout(Builder &b, Value input, double rate, Value like) {
  if (!options.dropout || rate == 0 || graph.getRows() == 0 || sizeOf(input) == 0)
    return input;
  KeyedRows keyed = keyByRow(graph, shapeOf(input), like);
  Value keys = keyed.selectKeys(b, getBatchInput(graph, kRowKeysInput));
  Value byRow = keyed.arrange(b, input);
  Value dropped =
      b.create<DropoutOp>(byRow.getType(), byRow, keys, rate, options.firstStream + nodeIndex);
  return keyed.restore(b, dropped);
}

Value GraphImporter::drawUniform(Builder &b, Sizes sizes, std::optional<float> seed, Value like) {
  if (graph.getRows() == 0 || product(sizes) == 0)
    return b.splat(sizes, b.ops.getF32Type(), 0.5);
  int64_t stream = seed ? deriveKey(options.firstStream, std::bit_cast<uint32_t>(*seed))
                        : options.firstStream + nodeIndex;
  KeyedRows keyed = keyByRow(graph, sizes, like);
  Value keys = keyed.selectKeys(b, getBatchInput(graph, kRowKeysInput));
  // With 23 bits, the middle of each interval is an f32.
  Value bits = b.binary(BinaryKind::Shr, buildElementKeys(b, keys, stream, keyed.shape()), 9);
  return keyed.restore(b, b.mul(b.add(b.convert(bits, b.ops.getF32Type()), 0.5), 0x1p-23));
}

std::optional<int64_t> GraphImporter::paddingRow(Value table) const {
  auto read = table.getDefiningOp<ReadOp>();
  return read ? initializers.findVariable(read.getVariable())->paddingRow : std::nullopt;
}

} // namespace neb::onnx_import
