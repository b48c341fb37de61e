// The values of an initializer or a constant, converted to the type that the IR computes with.
#pragma once

#include "frontends/onnx/ModelFile.h"
#include "support/Files.h"
#include "support/TensorSpec.h"

#include <mlir/IR/BuiltinAttributes.h>

namespace neb::onnx_import {

/// The type that stands for `onnxType` in files, if the importer supports it.
Result<DType> importDType(int64_t onnxType);

/// The IR's element type for a supported type: every float is computed as f32.
mlir::Type importElementType(DType dtype, mlir::MLIRContext *context);

class StoredTensor {
public:
  /// Checks the tensor's type, shape and length. `proto` must outlive the result. One that the
  /// model only names has no values here.
  static Result<StoredTensor> describe(const ModelFile &file, const onnx::TensorProto &proto,
                                       bool hasValues = true);

  /// The type in the IR.
  const TensorSpec &spec() const { return irSpec; }
  DType fileType() const { return storedType; }
  const std::optional<FileRange> &fileRange() const { return range; }

  /// Gives `sink` the first `count` elements in pieces.
  Status stream(int64_t count, const ByteSink &sink) const;
  Result<mlir::DenseElementsAttr> load(mlir::MLIRContext *context) const;
  Result<std::vector<double>> leadingValues(int64_t count) const;

private:
  Status convert(std::span<const std::byte> stored, const ByteSink &sink) const;

  const onnx::TensorProto *proto = nullptr;
  std::optional<FileRange> range;
  bool hasValues = true;
  DType storedType = DType::F32;
  TensorSpec irSpec;
};

} // namespace neb::onnx_import
