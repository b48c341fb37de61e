// ONNX does not say which initializers are parameters. For a file without Nebula's metadata, their
// uses and values decide; their names never do.
#pragma once

#include "frontends/onnx/StoredTensor.h"

#include <llvm/ADT/StringSet.h>

namespace neb::onnx_import {

/// The float initializers that a gradient can reach, less scalars, masks and computed tables.
llvm::StringSet<> guessWeights(const onnx::GraphProto &graph,
                               const llvm::StringMap<StoredTensor> &tensors);

/// Whether `tensor` is a matrix of zeros and ones, or holds only zeros and hugely negative values.
bool isMask(const StoredTensor &tensor);

} // namespace neb::onnx_import
