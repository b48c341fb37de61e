// Element types and shapes, as files, bundles and messages describe them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace neb {

/// Tensors are dense, row-major and little-endian. A `Bool` is one byte, 0 or 1.
enum class DType : uint8_t { Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64 };

constexpr size_t byteWidth(DType dtype) {
  switch (dtype) {
  case DType::Bool:
  case DType::U8:
  case DType::I8:
    return 1;
  case DType::I16:
  case DType::F16:
  case DType::BF16:
    return 2;
  case DType::I32:
  case DType::F32:
    return 4;
  case DType::I64:
  case DType::F64:
    return 8;
  }
  return 0;
}

constexpr bool isFloat(DType dtype) { return dtype >= DType::F16; }

struct TensorSpec {
  DType dtype = DType::F32;
  std::vector<int64_t> shape;

  int64_t elements() const {
    int64_t count = 1;
    for (int64_t size : shape)
      count *= size;
    return count;
  }
  size_t bytes() const { return elements() * byteWidth(dtype); }
  bool operator==(const TensorSpec &) const = default;
};

} // namespace neb
