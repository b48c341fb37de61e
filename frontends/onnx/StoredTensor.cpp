#include "frontends/onnx/StoredTensor.h"

#include "frontends/onnx/Shapes.h"
#include "support/Elements.h"
#include "support/WeightSource.h"

#include <cfloat>
#include <cmath>
#include <cstring>

using namespace mlir;

namespace neb::onnx_import {
namespace {

using onnx::TensorProto;

/// The names of the types from 17 on, which are newer than our copy of the schema.
std::string typeName(int64_t onnxType) {
  constexpr std::array kNewer = {
      "float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "uint4",
      "int4",         "float4e2m1",     "float8e8m0", "uint2",          "int2"};
  if (onnxType >= 0 && onnxType <= TensorProto::BFLOAT16)
    return StringRef(TensorProto::DataType_Name(static_cast<int>(onnxType))).lower();
  uint64_t index = static_cast<uint64_t>(onnxType) - TensorProto::BFLOAT16 - 1;
  return index < kNewer.size() ? kNewer[index] : std::to_string(onnxType);
}

/// The values that a message holds itself, laid out as raw data would be.
std::string bytesInMessage(const TensorProto &proto, DType stored) {
  std::string bytes = proto.raw_data();
  auto append = [&](const auto &values) {
    // Narrow types take a 32-bit word for each element, and little-endian order puts theirs first.
    for (auto value : values)
      bytes.append(reinterpret_cast<const char *>(&value), byteWidth(stored));
  };
  if (stored == DType::F32)
    append(proto.float_data());
  else if (stored == DType::F64)
    append(proto.double_data());
  else if (stored == DType::I64)
    append(proto.int64_data());
  else
    append(proto.int32_data());
  return bytes;
}

/// A mask's "lowest double" must stay finite, as the lowest float.
std::vector<float> narrowDoubles(std::span<const std::byte> stored) {
  std::vector<float> values(stored.size() / sizeof(double));
  for (size_t i = 0; i < values.size(); ++i) {
    double value = 0;
    std::memcpy(&value, &stored[i * sizeof(double)], sizeof(double));
    values[i] = std::isfinite(value) ? std::clamp<double>(value, -FLT_MAX, FLT_MAX) : value;
  }
  return values;
}

} // namespace

Result<DType> importDType(int64_t onnxType) {
  switch (onnxType) {
  case TensorProto::BOOL:
    return DType::Bool;
  case TensorProto::INT8:
    return DType::I8;
  case TensorProto::INT32:
    return DType::I32;
  case TensorProto::INT64:
    return DType::I64;
  case TensorProto::FLOAT16:
    return DType::F16;
  case TensorProto::BFLOAT16:
    return DType::BF16;
  case TensorProto::FLOAT:
    return DType::F32;
  case TensorProto::DOUBLE:
    return DType::F64;
  default:
    return badInput("the element type {} is not supported; use bool, int8, int32, int64, float16, "
                    "bfloat16, float or double",
                    typeName(onnxType));
  }
}

Type importElementType(DType dtype, MLIRContext *context) {
  if (isFloat(dtype))
    return Float32Type::get(context);
  return IntegerType::get(context, dtype == DType::Bool ? 1 : 8 * byteWidth(dtype));
}

Result<StoredTensor> StoredTensor::describe(const ModelFile &file, const TensorProto &proto,
                                            bool hasValues) {
  StoredTensor tensor;
  tensor.hasValues = hasValues;
  tensor.proto = &proto;
  // Older exporters keep masks as uint8; `convert` checks that they are nothing more.
  bool isByteMask = proto.data_type() == TensorProto::UINT8;
  NEB_ASSIGN(tensor.storedType, isByteMask ? DType::I8 : importDType(proto.data_type()));
  tensor.irSpec = {isFloat(tensor.storedType) ? DType::F32 : tensor.storedType,
                   {proto.dims().begin(), proto.dims().end()}};
  NEB_TRY(checkShape(tensor.irSpec.shape));
  if (!hasValues)
    return tensor;
  NEB_ASSIGN(tensor.range, file.locate(proto));

  uint64_t needed = tensor.irSpec.elements() * byteWidth(tensor.storedType);
  uint64_t held =
      tensor.range ? tensor.range->bytes : bytesInMessage(proto, tensor.storedType).size();
  // External data without a length may be followed by other tensors.
  if (held < needed || (held > needed && proto.data_location() != TensorProto::EXTERNAL))
    return badInput("it holds {} bytes where its shape {} needs {}; export the model again", held,
                    formatShape(tensor.irSpec.shape), needed);
  return tensor;
}

Status StoredTensor::convert(std::span<const std::byte> stored, const ByteSink &sink) const {
  if (storedType == DType::Bool || proto->data_type() == TensorProto::UINT8) {
    if (llvm::any_of(stored, [](std::byte value) { return value > std::byte{1}; }))
      return badInput("the element type {} is supported only for the values 0 and 1",
                      typeName(proto->data_type()));
  }
  if (storedType == irSpec.dtype)
    return sink(stored);
  std::vector<float> values;
  if (storedType == DType::F64) {
    values = narrowDoubles(stored);
  } else {
    values.resize(stored.size() / byteWidth(storedType));
    convertElements(storedType, stored, DType::F32, std::as_writable_bytes(std::span(values)));
  }
  return sink(std::as_bytes(std::span(values)));
}

Status StoredTensor::stream(int64_t count, const ByteSink &sink) const {
  if (!hasValues)
    return badInput("the model names its values, and does not hold them");
  if (!range) {
    std::string bytes = bytesInMessage(*proto, storedType);
    return convert(std::as_bytes(std::span(bytes)).first(count * byteWidth(storedType)), sink);
  }
  return streamTensor(range->file, range->offset, {storedType, {count}},
                      [&](std::span<const std::byte> piece) { return convert(piece, sink); });
}

Result<DenseElementsAttr> StoredTensor::load(MLIRContext *context) const {
  std::vector<char> bytes;
  NEB_TRY(stream(irSpec.elements(), [&](std::span<const std::byte> piece) {
    const char *start = reinterpret_cast<const char *>(piece.data());
    bytes.insert(bytes.end(), start, start + piece.size());
    return Status();
  }));
  auto type = RankedTensorType::get(irSpec.shape, importElementType(irSpec.dtype, context));
  if (irSpec.dtype == DType::Bool)
    return DenseElementsAttr::get(type, ArrayRef(SmallVector<bool>(bytes.begin(), bytes.end())));
  return DenseElementsAttr::getFromRawBuffer(type, bytes);
}

Result<std::vector<double>> StoredTensor::leadingValues(int64_t count) const {
  std::vector<double> values;
  NEB_TRY(stream(std::min(count, irSpec.elements()), [&](std::span<const std::byte> piece) {
    size_t done = values.size();
    values.resize(done + piece.size() / byteWidth(irSpec.dtype));
    convertElements(irSpec.dtype, piece, DType::F64,
                    std::as_writable_bytes(std::span(values).subspan(done)));
    return Status();
  }));
  return values;
}

} // namespace neb::onnx_import
