// Questions about a model's nodes that need no shapes.
#pragma once

#include "frontends/onnx/ModelFile.h"

#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/StringSet.h>

namespace neb::onnx_import {

using NodeList = google::protobuf::RepeatedPtrField<onnx::NodeProto>;
using OpsetList = google::protobuf::RepeatedPtrField<onnx::OperatorSetIdProto>;

/// The node's name or, since names are optional, that of its first output.
std::string nodeName(const onnx::NodeProto &node);

bool isStandardDomain(llvm::StringRef domain);

/// The version of the standard operators that `opsets` imports, if it does.
std::optional<int64_t> findStandardOpset(const OpsetList &opsets);

/// Adds the names that `node`'s subgraphs use, which include those they take from outer scopes.
void collectCaptures(const onnx::NodeProto &node, llvm::StringSet<> &names);

/// The nodes that computing `outputs` needs, in their order.
std::vector<const onnx::NodeProto *> findNeededNodes(const NodeList &nodes,
                                                     llvm::ArrayRef<std::string> outputs);

/// A model's local functions.
class Functions {
public:
  explicit Functions(const onnx::ModelProto &model);

  /// The function that `node` calls, or null.
  const onnx::FunctionProto *find(const onnx::NodeProto &node) const;

  /// The values of the attributes that a call leaves out.
  static std::vector<onnx::AttributeProto> defaultAttributes(const onnx::FunctionProto &function);

private:
  std::map<std::tuple<std::string, std::string, std::string>, const onnx::FunctionProto *> byName;
};

/// Fails with one message that lists each operator without a handler in `nodes` and the functions
/// they call. Subgraphs are left out, since only the branch that is taken matters.
Status checkSupported(llvm::ArrayRef<const onnx::NodeProto *> nodes, int64_t opset,
                      const Functions &functions);

} // namespace neb::onnx_import
