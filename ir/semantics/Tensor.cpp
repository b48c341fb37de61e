#include "ir/semantics/Tensor.h"

#include <cstring>

using namespace mlir;

namespace neb {
namespace {

APFloat roundTo(Type element, double value) {
  APFloat rounded(value);
  bool inexact = false;
  rounded.convert(cast<FloatType>(element).getFloatSemantics(), APFloat::rmNearestTiesToEven,
                  &inexact);
  return rounded;
}

int64_t wrapTo(unsigned width, uint64_t bits) {
  return width == 1 ? bits & 1 : llvm::SignExtend64(bits, width);
}

} // namespace

Tensor::Tensor(Type tensorType) : type(cast<RankedTensorType>(tensorType)) {
  if (type.getElementType().isFloat())
    reals.resize(type.getNumElements());
  else
    integers.resize(type.getNumElements());
}

Tensor::Tensor(DenseElementsAttr elements) : Tensor(Type(elements.getType())) {
  if (type.getElementType().isFloat())
    llvm::transform(elements.getValues<APFloat>(), reals.begin(),
                    [](const APFloat &value) { return value.convertToDouble(); });
  else
    llvm::transform(elements.getValues<APInt>(), integers.begin(), [](const APInt &value) {
      return wrapTo(value.getBitWidth(), value.getZExtValue());
    });
}

Tensor::Tensor(Type tensorType, std::span<const std::byte> bytes) : Tensor(tensorType) {
  unsigned width = type.getElementTypeBitWidth();
  size_t stride = llvm::divideCeil(width, 8);
  assert(bytes.size() == size() * stride);
  auto real = dyn_cast<FloatType>(type.getElementType());
  for (int64_t i = 0; i < size(); ++i) {
    uint64_t bits = 0;
    std::memcpy(&bits, &bytes[i * stride], stride);
    if (!real)
      integers[i] = wrapTo(width, bits);
    else if (real.isF32())
      reals[i] = std::bit_cast<float>(static_cast<uint32_t>(bits));
    else
      reals[i] = APFloat(real.getFloatSemantics(), APInt(width, bits)).convertToDouble();
  }
}

DenseElementsAttr Tensor::toAttribute() const {
  if (type.getElementType().isInteger(1))
    return DenseElementsAttr::get(type, SmallVector<bool>(integers.begin(), integers.end()));
  std::vector<std::byte> bytes = toBytes();
  return DenseElementsAttr::getFromRawBuffer(
      type, ArrayRef(reinterpret_cast<const char *>(bytes.data()), bytes.size()));
}

std::vector<std::byte> Tensor::toBytes() const {
  size_t stride = llvm::divideCeil(type.getElementTypeBitWidth(), 8);
  Type element = type.getElementType();
  std::vector<std::byte> bytes(size() * stride);
  for (int64_t i = 0; i < size(); ++i) {
    uint64_t bits = !isReal()         ? integers[i]
                    : element.isF32() ? std::bit_cast<uint32_t>(static_cast<float>(reals[i]))
                                      : roundTo(element, reals[i]).bitcastToAPInt().getZExtValue();
    std::memcpy(&bytes[i * stride], &bits, stride);
  }
  return bytes;
}

void Tensor::fitToType() {
  Type element = type.getElementType();
  unsigned width = type.getElementTypeBitWidth();
  for (int64_t &value : integers)
    value = wrapTo(width, value);
  if (width < 64)
    for (double &value : reals)
      value = width == 32 ? static_cast<float>(value) : roundTo(element, value).convertToDouble();
}

} // namespace neb
