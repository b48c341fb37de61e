// The weights that an export names and does not hold; docs/reference/onnx.md describes the
// metadata.
#pragma once

#include "frontends/onnx/ModelFile.h"
#include "frontends/onnx/OnnxModel.h"

#include <llvm/ADT/StringMap.h>

namespace neb::onnx_import {

/// By the name of the initializer.
Result<llvm::StringMap<WeightSource>> readSources(const ModelFile &file,
                                                  const CheckpointPlace &checkpoint);

} // namespace neb::onnx_import
