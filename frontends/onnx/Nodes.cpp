#include "frontends/onnx/Nodes.h"

#include "frontends/onnx/Operators.h"

#include <llvm/ADT/StringExtras.h>

#include <set>

namespace neb::onnx_import {
namespace {

/// Fields that are newer than our copy of the schema, which Protobuf keeps as unknown ones.
constexpr int kNodeOverloadField = 8;
constexpr int kFunctionDefaultsField = 11;
constexpr int kFunctionOverloadField = 13;

template <typename Message>
std::vector<std::string> readNewerField(const Message &message, int number) {
  std::vector<std::string> values;
  for (int i = 0; i < message.unknown_fields().field_count(); ++i) {
    const google::protobuf::UnknownField &field = message.unknown_fields().field(i);
    if (field.number() == number && field.type() == field.TYPE_LENGTH_DELIMITED)
      values.push_back(field.length_delimited());
  }
  return values;
}

std::string describeOperator(const onnx::NodeProto &node, int64_t opset) {
  if (!isStandardDomain(node.domain()))
    return node.domain() + "." + node.op_type();
  if (findOperator(node.op_type(), kNewestOpset))
    return fmt::format("{} at opset {}", node.op_type(), opset);
  return node.op_type();
}

struct UnsupportedOperators {
  void scan(llvm::ArrayRef<const onnx::NodeProto *> nodes, int64_t opset) {
    for (const onnx::NodeProto *node : nodes) {
      if (findOwnFunction(node->domain(), node->op_type()))
        continue;
      if (const onnx::FunctionProto *function = functions.find(*node)) {
        if (scanned.insert(function).second)
          scan(llvm::to_vector(llvm::make_pointer_range(function->node())),
               findStandardOpset(function->opset_import()).value_or(opset));
      } else if (!isStandardDomain(node->domain()) || !findOperator(node->op_type(), opset)) {
        found[describeOperator(*node, opset)].push_back(node);
      }
    }
  }

  const Functions &functions;
  std::set<const onnx::FunctionProto *> scanned;
  std::map<std::string, std::vector<const onnx::NodeProto *>> found;
};

} // namespace

std::string nodeName(const onnx::NodeProto &node) {
  return node.name().empty() && node.output_size() > 0 ? node.output(0) : node.name();
}

bool isStandardDomain(llvm::StringRef domain) { return domain.empty() || domain == "ai.onnx"; }

std::optional<int64_t> findStandardOpset(const OpsetList &opsets) {
  for (const onnx::OperatorSetIdProto &opset : opsets)
    if (isStandardDomain(opset.domain()))
      return opset.version();
  return std::nullopt;
}

void collectCaptures(const onnx::NodeProto &node, llvm::StringSet<> &names) {
  for (const onnx::AttributeProto &attribute : node.attribute()) {
    for (const onnx::ValueInfoProto &output : attribute.g().output())
      names.insert(output.name());
    for (const onnx::NodeProto &inner : attribute.g().node()) {
      names.insert_range(inner.input());
      collectCaptures(inner, names);
    }
  }
}

std::vector<const onnx::NodeProto *> findNeededNodes(const NodeList &nodes,
                                                     llvm::ArrayRef<std::string> outputs) {
  llvm::StringSet<> names;
  names.insert_range(outputs);
  auto isNeeded = [&](const std::string &name) { return !name.empty() && names.contains(name); };
  std::vector<const onnx::NodeProto *> needed;
  for (const onnx::NodeProto &node : llvm::reverse(nodes)) {
    if (llvm::none_of(node.output(), isNeeded))
      continue;
    needed.push_back(&node);
    names.insert_range(node.input());
    collectCaptures(node, names);
  }
  std::ranges::reverse(needed);
  return needed;
}

Functions::Functions(const onnx::ModelProto &model) {
  for (const onnx::FunctionProto &function : model.functions())
    byName[{function.domain(), function.name(),
            llvm::join(readNewerField(function, kFunctionOverloadField), "")}] = &function;
}

const onnx::FunctionProto *Functions::find(const onnx::NodeProto &node) const {
  auto found = byName.find(
      {node.domain(), node.op_type(), llvm::join(readNewerField(node, kNodeOverloadField), "")});
  return found == byName.end() ? nullptr : found->second;
}

std::vector<onnx::AttributeProto>
Functions::defaultAttributes(const onnx::FunctionProto &function) {
  std::vector<onnx::AttributeProto> defaults;
  for (const std::string &bytes : readNewerField(function, kFunctionDefaultsField))
    if (onnx::AttributeProto attribute; attribute.ParseFromString(bytes))
      defaults.push_back(std::move(attribute));
  return defaults;
}

Status checkSupported(llvm::ArrayRef<const onnx::NodeProto *> nodes, int64_t opset,
                      const Functions &functions) {
  UnsupportedOperators unsupported{functions};
  unsupported.scan(nodes, opset);
  if (unsupported.found.empty())
    return {};
  std::string list;
  for (const auto &[name, uses] : unsupported.found) {
    list += fmt::format("\n  {}: node \"{}\"", name, nodeName(*uses.front()));
    if (uses.size() > 1)
      list += fmt::format(" and {} more", uses.size() - 1);
  }
  return badInput(
      "these operators are not supported:{}\ndocs/reference/operators.md lists those that are; a "
      "quantised or runtime-optimised model must be exported again without that step",
      list);
}

} // namespace neb::onnx_import
