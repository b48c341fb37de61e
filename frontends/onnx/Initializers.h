// Decides which initializers train, which are buffers, and which become constants in the IR.
#pragma once

#include "frontends/onnx/OnnxModel.h"
#include "frontends/onnx/StoredTensor.h"

namespace neb::onnx_import {

class Initializers {
public:
  /// `file` must outlive the result.
  static Result<Initializers> classify(const ModelFile &file, const CheckpointPlace &checkpoint);

  const std::vector<OnnxVariable> &variables() const { return variableList; }
  const std::vector<SharedInitializer> &shared() const { return sharedList; }
  void settleShared(llvm::function_ref<bool(const SharedInitializer &)> isTied);

  /// The values of an initializer or a split alias, or null for another name.
  const StoredTensor *findTensor(llvm::StringRef name) const;
  /// Null for an initializer that is a constant in the IR, too.
  const OnnxVariable *findVariable(llvm::StringRef name) const;

private:
  void addVariable(OnnxVariable variable);
  Status readPaddingRows(const ModelFile &file);

  llvm::StringMap<StoredTensor> tensors;
  std::vector<OnnxVariable> variableList;
  llvm::StringMap<size_t> variableIndex;
  std::vector<SharedInitializer> sharedList;
};

} // namespace neb::onnx_import
