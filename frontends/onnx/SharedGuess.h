// An exporter stores equal weights once and names the others through `Identity`, whether they were
// one parameter or only started alike. This finds such groups, and tells the two kinds apart.
#pragma once

#include "frontends/onnx/OnnxModel.h"
#include "frontends/onnx/StoredTensor.h"

namespace neb::onnx_import {

Result<std::vector<SharedInitializer>> findShared(const onnx::GraphProto &graph,
                                                  llvm::ArrayRef<OnnxVariable> variables,
                                                  const llvm::StringMap<StoredTensor> &tensors);

} // namespace neb::onnx_import
