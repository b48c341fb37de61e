#include "runtime/engine/Packing.h"

#include "support/Safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace neb {
namespace {

/// Wider fields could not be shifted into place within one word.
constexpr uint32_t kMaxBits = 56;

size_t packedBytes(size_t count, uint32_t bits) { return (count * bits + 7) / 8; }

template <typename Visitor>
void withInteger(DType dtype, Visitor visitor) {
  switch (dtype) {
  case DType::Bool: // NOLINT(bugprone-branch-clone): the branches differ in type.
  case DType::U8:
    return visitor(uint8_t());
  case DType::I8:
    return visitor(int8_t());
  case DType::I16:
    return visitor(int16_t());
  case DType::I32:
    return visitor(int32_t());
  default:
    return visitor(int64_t());
  }
}

template <typename T>
T elementAt(const std::string &bytes, size_t index) {
  T value;
  std::memcpy(&value, bytes.data() + index * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
void narrow(proto::Tensor &tensor) {
  const std::string &bytes = tensor.data();
  size_t count = bytes.size() / sizeof(T);
  T least = elementAt<T>(bytes, 0), most = least;
  for (size_t i = 0; i < count; ++i) {
    least = std::min(least, elementAt<T>(bytes, i));
    most = std::max(most, elementAt<T>(bytes, i));
  }
  uint32_t bits = std::bit_width(uint64_t(most) - uint64_t(least));
  if (bits >= std::min<size_t>(kMaxBits + 1, 8 * sizeof(T)))
    return;

  std::string packed(packedBytes(count, bits) + sizeof(uint64_t), '\0');
  uint64_t word = 0;
  uint32_t filled = 0;
  char *next = packed.data();
  for (size_t i = 0; i < count; ++i) {
    word |= (uint64_t(elementAt<T>(bytes, i)) - uint64_t(least)) << filled;
    filled += bits;
    std::memcpy(next, &word, sizeof word);
    next += filled / 8;
    word >>= filled / 8 * 8;
    filled %= 8;
  }
  packed.resize(packedBytes(count, bits));
  tensor.set_data(std::move(packed));
  tensor.set_bits(bits);
  tensor.set_minimum(least);
}

template <typename T>
std::string widen(proto::Tensor &tensor, size_t count) {
  std::string &packed = *tensor.mutable_data();
  packed.append(sizeof(uint64_t), '\0');
  std::string bytes(count * sizeof(T), '\0');
  uint64_t bits = tensor.bits(), mask = (uint64_t{1} << bits) - 1, least = tensor.minimum();
  for (size_t i = 0; i < count; ++i) {
    uint64_t word = 0;
    std::memcpy(&word, packed.data() + i * bits / 8, sizeof word);
    auto value = T(least + (word >> (i * bits % 8) & mask));
    std::memcpy(bytes.data() + i * sizeof(T), &value, sizeof(T));
  }
  return bytes;
}

} // namespace

proto::Tensor pack(DType dtype, std::string bytes) {
  proto::Tensor tensor;
  tensor.set_data(std::move(bytes));
  if (!isFloat(dtype) && !tensor.data().empty())
    withInteger(dtype, [&]<typename T>(T) { narrow<T>(tensor); });
  return tensor;
}

Result<std::string> unpack(const TensorSpec &spec, proto::Tensor tensor) {
  bool fits = tensor.has_bits()
                  ? !isFloat(spec.dtype) && tensor.bits() <= kMaxBits &&
                        tensor.data().size() == packedBytes(spec.elements(), tensor.bits())
                  : tensor.data().size() == spec.bytes();
  if (!fits)
    return systemFailure("transfer {} has {} bytes, which is not a {}", tensor.transfer(),
                         tensor.data().size(), describe(spec));
  if (!tensor.has_bits())
    return std::move(*tensor.mutable_data());
  std::string bytes;
  withInteger(spec.dtype, [&]<typename T>(T) { bytes = widen<T>(tensor, spec.elements()); });
  return bytes;
}

} // namespace neb
