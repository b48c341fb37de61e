// An ONNX graph as it is written, without the Protobuf classes.
#pragma once

#include "ir/Types.h"
#include "support/Error.h"

#include <mlir/IR/BuiltinAttributes.h>

#include <memory>
#include <string>
#include <variant>

namespace onnx {
class ModelProto;
} // namespace onnx

namespace neb::onnx_export {

/// The first opset with bitwise ops. Vendors' compilers lag behind the newest.
constexpr int kOpset = 18;

/// A named tensor of the graph. Integers are signed unless their type says otherwise.
struct Tensor {
  std::string name;
  mlir::Type element;
  Shape shape;
};

struct NodeAttribute {
  const char *name;
  std::variant<int64_t, float, std::string_view, llvm::ArrayRef<int64_t>> value;
};

class Graph {
public:
  explicit Graph(llvm::StringRef name);
  ~Graph();

  Tensor input(llvm::StringRef name, mlir::RankedTensorType type);
  void output(llvm::StringRef name, const Tensor &tensor);

  Tensor constant(mlir::DenseElementsAttr elements);
  Tensor node(llvm::StringRef op, llvm::ArrayRef<Tensor> operands, mlir::Type element,
              llvm::ArrayRef<int64_t> shape, llvm::ArrayRef<NodeAttribute> attributes = {});
  Tensor cast(const Tensor &input, mlir::Type element);

  Result<std::string> serialize() const;

private:
  std::string nextName();

  std::unique_ptr<::onnx::ModelProto> model;
  llvm::DenseMap<mlir::Attribute, Tensor> constants;
  int64_t names = 0;
};

} // namespace neb::onnx_export
