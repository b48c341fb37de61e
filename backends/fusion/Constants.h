// The constant tensors of all of a cloud's stages, each stored once.
#pragma once

#include "backends/fusion/Graph.h"

#include <string>

namespace neb::fusion {

/// Every buffer that the fuser places starts at a multiple of this.
constexpr int64_t kBufferAlignment = 64;

class ConstantPool {
public:
  Place add(mlir::DenseElementsAttr elements);
  const std::string &bytes() const { return storage; }

private:
  llvm::DenseMap<mlir::Attribute, int64_t> offsets;
  std::string storage;
};

} // namespace neb::fusion
