#include "backends/onnx/Graph.h"

#include "ir/semantics/Tensor.h"

#include <onnx/onnx_pb.h>

#include <climits>

namespace neb::onnx_export {
namespace {

/// The version of the file format that came with `kOpset`.
constexpr int kIrVersion = 8;

::onnx::TensorProto::DataType encode(mlir::Type element) {
  using Proto = ::onnx::TensorProto;
  bool isUnsigned = element.isUnsignedInteger();
  switch (element.getIntOrFloatBitWidth()) {
  case 1:
    return Proto::BOOL;
  case 8:
    return isUnsigned ? Proto::UINT8 : Proto::INT8;
  case 16:
    return element.isBF16() ? Proto::BFLOAT16 : Proto::FLOAT16;
  case 32:
    return element.isFloat() ? Proto::FLOAT : isUnsigned ? Proto::UINT32 : Proto::INT32;
  default:
    return element.isFloat() ? Proto::DOUBLE : isUnsigned ? Proto::UINT64 : Proto::INT64;
  }
}

void describe(const Tensor &tensor, ::onnx::ValueInfoProto &info) {
  info.set_name(tensor.name);
  ::onnx::TypeProto::Tensor &type = *info.mutable_type()->mutable_tensor_type();
  type.set_elem_type(encode(tensor.element));
  // A scalar has an empty shape; without any, its rank would be unknown.
  ::onnx::TensorShapeProto &shape = *type.mutable_shape();
  for (int64_t size : tensor.shape)
    shape.add_dim()->set_dim_value(size);
}

void describe(const NodeAttribute &attribute, ::onnx::AttributeProto &proto) {
  proto.set_name(attribute.name);
  if (const auto *integer = std::get_if<int64_t>(&attribute.value)) {
    proto.set_type(::onnx::AttributeProto::INT);
    proto.set_i(*integer);
  } else if (const auto *real = std::get_if<float>(&attribute.value)) {
    proto.set_type(::onnx::AttributeProto::FLOAT);
    proto.set_f(*real);
  } else if (const auto *text = std::get_if<std::string_view>(&attribute.value)) {
    proto.set_type(::onnx::AttributeProto::STRING);
    proto.set_s(std::string(*text));
  } else {
    proto.set_type(::onnx::AttributeProto::INTS);
    for (int64_t each : std::get<llvm::ArrayRef<int64_t>>(attribute.value))
      proto.add_ints(each);
  }
}

} // namespace

Graph::Graph(llvm::StringRef name) : model(std::make_unique<::onnx::ModelProto>()) {
  model->set_ir_version(kIrVersion);
  model->set_producer_name("Nebula");
  model->add_opset_import()->set_version(kOpset);
  model->mutable_graph()->set_name(name.str());
}

Graph::~Graph() = default;

std::string Graph::nextName() { return fmt::format("neb:{}", names++); }

Tensor Graph::input(llvm::StringRef name, mlir::RankedTensorType type) {
  Tensor tensor = {name.str(), type.getElementType(), Shape(type.getShape())};
  describe(tensor, *model->mutable_graph()->add_input());
  return tensor;
}

void Graph::output(llvm::StringRef name, const Tensor &tensor) {
  // One tensor may be several outputs, or an input too, and each needs a name of its own.
  Tensor named = node("Identity", tensor, tensor.element, tensor.shape);
  named.name = name;
  model->mutable_graph()->mutable_node()->rbegin()->set_output(0, named.name);
  describe(named, *model->mutable_graph()->add_output());
}

Tensor Graph::constant(mlir::DenseElementsAttr elements) {
  Tensor &tensor = constants[elements];
  if (!tensor.name.empty())
    return tensor;
  tensor = {nextName(), elements.getElementType(), Shape(elements.getType().getShape())};
  ::onnx::TensorProto &proto = *model->mutable_graph()->add_initializer();
  proto.set_name(tensor.name);
  proto.set_data_type(encode(tensor.element));
  proto.mutable_dims()->Add(tensor.shape.begin(), tensor.shape.end());
  std::vector<std::byte> bytes = neb::Tensor(elements).toBytes();
  proto.set_raw_data(bytes.data(), bytes.size());
  return tensor;
}

Tensor Graph::node(llvm::StringRef op, llvm::ArrayRef<Tensor> operands, mlir::Type element,
                   llvm::ArrayRef<int64_t> shape, llvm::ArrayRef<NodeAttribute> attributes) {
  Tensor result = {nextName(), element, Shape(shape)};
  ::onnx::NodeProto &proto = *model->mutable_graph()->add_node();
  proto.set_op_type(op.str());
  proto.set_name(fmt::format("{}.{}", op.str(), names - 1));
  for (const Tensor &operand : operands)
    proto.add_input(operand.name);
  proto.add_output(result.name);
  for (const NodeAttribute &attribute : attributes)
    describe(attribute, *proto.add_attribute());
  return result;
}

Tensor Graph::cast(const Tensor &input, mlir::Type element) {
  if (input.element == element)
    return input;
  return node("Cast", input, element, input.shape, {{"to", int64_t{encode(element)}}});
}

Result<std::string> Graph::serialize() const {
  if (model->ByteSizeLong() > INT_MAX)
    return badInput("stage \"{}\" has over 2 GB of constants, more than an ONNX file holds",
                    model->graph().name());
  return model->SerializeAsString();
}

} // namespace neb::onnx_export
