#include "runtime/engine/Packing.h"

#include "support/Safetensors.h"

#include <zstd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <optional>

namespace neb {
namespace {

/// Wider fields could not be shifted into place within one word.
constexpr uint32_t kMaxBits = 56;
/// Below this many bytes, a Zstandard frame's tables cost more than they save.
constexpr size_t kLeastCompressed = 128;

size_t packedBytes(size_t count, uint32_t bits) { return (count * bits + 7) / 8; }

template <typename T>
T elementAt(const char *bytes, size_t index) {
  T value;
  std::memcpy(&value, bytes + index * sizeof(T), sizeof(T));
  return value;
}

// Fields of a few bits.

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

/// Gives `visitor` a constant, so that its loops vectorise, if several fields just fill a byte.
template <typename Visitor>
void withByteFields(uint32_t bits, Visitor visitor) {
  if (bits == 1)
    visitor(std::integral_constant<size_t, 1>());
  else if (bits == 2)
    visitor(std::integral_constant<size_t, 2>());
  else if (bits == 4)
    visitor(std::integral_constant<size_t, 4>());
}

template <typename T>
std::string narrow(const std::string &bytes, uint32_t bits, T least) {
  size_t count = bytes.size() / sizeof(T), done = 0;
  std::string packed(packedBytes(count, bits) + sizeof(uint64_t), '\0');
  const char *source = bytes.data();
  char *next = packed.data();
  if constexpr (sizeof(T) == 1)
    withByteFields(bits, [&, source, least, target = next](auto width) {
      constexpr size_t kPerByte = 8 / decltype(width)::value;
      size_t whole = count / kPerByte;
      for (size_t i = 0; i < whole; ++i) {
        uint8_t byte = 0;
        for (size_t field = 0; field < kPerByte; ++field)
          byte |= uint8_t(source[i * kPerByte + field] - least) << (field * width);
        target[i] = char(byte);
      }
      next += whole;
      done = whole * kPerByte;
    });
  uint64_t word = 0;
  uint32_t filled = 0;
  for (size_t i = done; i < count; ++i) {
    word |= (uint64_t(elementAt<T>(source, i)) - uint64_t(least)) << filled;
    filled += bits;
    std::memcpy(next, &word, sizeof word);
    next += filled / 8;
    word >>= filled / 8 * 8;
    filled %= 8;
  }
  packed.resize(packedBytes(count, bits));
  return packed;
}

template <typename T>
std::string widen(std::string packed, size_t count, uint64_t bits, uint64_t least) {
  packed.append(sizeof(uint64_t), '\0');
  std::string bytes(count * sizeof(T), '\0');
  const char *source = packed.data();
  char *target = bytes.data();
  size_t done = 0;
  if constexpr (sizeof(T) == 1)
    withByteFields(bits, [&done, count, source, target, least](auto width) {
      constexpr size_t kPerByte = 8 / decltype(width)::value;
      size_t whole = count / kPerByte;
      for (size_t i = 0; i < whole; ++i) {
        auto byte = uint8_t(source[i]);
        for (size_t field = 0; field < kPerByte; ++field)
          target[i * kPerByte + field] =
              char(uint8_t(least) + (byte >> (field * width) & ((1 << width) - 1)));
      }
      done = whole * kPerByte;
    });
  uint64_t mask = (uint64_t{1} << bits) - 1;
  for (size_t i = done; i < count; ++i) {
    auto word = elementAt<uint64_t>(source + i * bits / 8, 0);
    auto value = T(least + (word >> (i * bits % 8) & mask));
    std::memcpy(target + i * sizeof(T), &value, sizeof(T));
  }
  return bytes;
}

// Sparse masks.

/// Nothing if more than one element in sixteen is set. Zstandard would take a bit for each byte.
std::optional<proto::Tensor> packGaps(const std::string &mask) {
  size_t ones = mask.size() - std::ranges::count(mask, '\0');
  if (mask.size() < 8 * kLeastCompressed || ones == 0 || ones > mask.size() / 16)
    return std::nullopt;
  uint32_t bits = std::bit_width(mask.size() / ones * 7 / 10) - 1;
  std::string codes;
  size_t written = 0;
  auto put = [&](bool bit) {
    if (written % 8 == 0)
      codes.push_back('\0');
    codes.back() = char(codes.back() | bit << written++ % 8);
  };
  for (size_t next = 0, one = 0; (one = mask.find_first_not_of('\0', next)) != mask.npos;
       next = one + 1) {
    size_t gap = one - next;
    for (size_t quotient = gap >> bits; quotient > 0; --quotient)
      put(false);
    put(true);
    for (uint32_t bit = 0; bit < bits; ++bit)
      put(gap >> bit & 1);
  }
  proto::Tensor tensor;
  tensor.set_data(std::move(codes));
  tensor.set_gap_bits(bits);
  return tensor;
}

std::optional<std::string> unpackGaps(const std::string &codes, uint32_t bits, size_t count) {
  std::string mask(count, '\0');
  size_t read = 0, end = 8 * codes.size();
  auto take = [&]() -> size_t {
    size_t position = read++;
    return position < end && codes[position / 8] >> position % 8 & 1;
  };
  for (size_t next = 0; read < end;) {
    size_t quotient = 0;
    while (read < end && !take())
      ++quotient;
    // Zeros fill the last byte.
    if (read + bits > end)
      break;
    if (quotient > count >> bits)
      return std::nullopt;
    next += quotient << bits;
    for (uint32_t bit = 0; bit < bits; ++bit)
      next += take() << bit;
    if (next >= count)
      return std::nullopt;
    mask[next++] = 1;
  }
  return mask;
}

// Zstandard.

enum class Effort { RunsOnly, Frequencies };

/// Nothing, unless the frame is shorter than `limit`.
std::optional<std::string> compress(const std::string &bytes, Effort effort, size_t limit) {
  thread_local std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(ZSTD_createCCtx(),
                                                                            ZSTD_freeCCtx);
  if (!context || limit < kLeastCompressed)
    return std::nullopt;
  // Negative levels leave the Huffman coder out. Codes are noise, in which a match is mere chance
  // and costs more than it saves; so the search is kept just good enough to find runs of zeros.
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_compressionLevel,
                         effort == Effort::RunsOnly ? -8 : 1);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_minMatch, 7);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_hashLog, 6);
  std::string frame(ZSTD_compressBound(bytes.size()), '\0');
  size_t size =
      ZSTD_compress2(context.get(), frame.data(), frame.size(), bytes.data(), bytes.size());
  if (ZSTD_isError(size) || size >= limit)
    return std::nullopt;
  frame.resize(size);
  return frame;
}

/// Nothing, unless the frame holds just `size` bytes. It never takes more memory than that.
std::optional<std::string> decompress(const std::string &frame, size_t size) {
  thread_local std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context(ZSTD_createDCtx(),
                                                                            ZSTD_freeDCtx);
  std::string bytes(size, '\0');
  if (!context ||
      ZSTD_decompressDCtx(context.get(), bytes.data(), size, frame.data(), frame.size()) != size)
    return std::nullopt;
  return bytes;
}

/// Turns a matrix of bytes with this many rows.
std::string transposed(const std::string &bytes, size_t rows) {
  std::string turned(bytes.size(), '\0');
  size_t columns = bytes.size() / rows;
  const char *source = bytes.data();
  char *target = turned.data();
  for (size_t row = 0; row < rows; ++row)
    for (size_t column = 0; column < columns; ++column)
      target[column * rows + row] = source[row * columns + column];
  return turned;
}

// The choice for each kind of tensor.

template <typename T>
void packIntegers(proto::Tensor &tensor) {
  const std::string &bytes = tensor.data();
  const char *source = bytes.data();
  size_t count = bytes.size() / sizeof(T);
  T least = elementAt<T>(source, 0), most = least;
  for (size_t i = 0; i < count; ++i) {
    least = std::min(least, elementAt<T>(source, i));
    most = std::max(most, elementAt<T>(source, i));
  }
  auto setFields = [&](std::string data, uint32_t bits) {
    tensor.set_data(std::move(data));
    if (bits < 8 * sizeof(T)) {
      tensor.set_bits(bits);
      tensor.set_minimum(least);
    }
  };
  uint32_t bits = std::bit_width(uint64_t(most) - uint64_t(least));
  if (sizeof(T) == 1) {
    // Zstandard counts bytes, so no field may straddle two.
    uint32_t aligned = std::bit_ceil(bits);
    size_t limit = packedBytes(count, bits);
    if (auto frame = aligned == 8
                         ? compress(bytes, Effort::Frequencies, limit)
                         : compress(narrow(bytes, aligned, least), Effort::Frequencies, limit)) {
      tensor.set_compressed(true);
      return setFields(std::move(*frame), aligned);
    }
  }
  if (bits < std::min<size_t>(kMaxBits + 1, 8 * sizeof(T)))
    setFields(narrow(bytes, bits, least), bits);
}

/// Whether a glance finds a run of zeros, as padding leaves.
bool hasZeroRun(const std::string &bytes) {
  constexpr size_t kStride = 32;
  const char *data = bytes.data();
  for (size_t word = 0; word + 1 < bytes.size() / sizeof(uint64_t); word += kStride)
    if ((elementAt<uint64_t>(data, word) | elementAt<uint64_t>(data, word + 1)) == 0)
      return true;
  return false;
}

/// Whether 16-bit floats begin with some that have few significant bits, as a codec's scales do.
bool isCoarse(const std::string &bytes) {
  constexpr size_t kSampled = 32;
  uint16_t seen = 0;
  for (size_t i = 0; i < std::min(kSampled, bytes.size() / 2); ++i)
    seen |= elementAt<uint16_t>(bytes.data(), i);
  return (seen & 0xF) == 0;
}

/// Other floats go as they are: compressing them would save little, and hold up a fast link.
void packFloats(proto::Tensor &tensor, bool isHalf) {
  const std::string &bytes = tensor.data();
  Effort effort = isHalf && isCoarse(bytes) ? Effort::Frequencies : Effort::RunsOnly;
  if (effort == Effort::RunsOnly && !hasZeroRun(bytes))
    return;
  if (auto frame = isHalf ? compress(transposed(bytes, bytes.size() / 2), effort, bytes.size())
                          : compress(bytes, effort, bytes.size())) {
    tensor.set_data(std::move(*frame));
    tensor.set_compressed(true);
  }
}

bool isHalf(DType dtype) { return isFloat(dtype) && byteWidth(dtype) == 2; }

} // namespace

proto::Tensor pack(DType dtype, std::string bytes) {
  if (std::optional sparse = dtype == DType::Bool ? packGaps(bytes) : std::nullopt)
    return *sparse;
  proto::Tensor tensor;
  tensor.set_data(std::move(bytes));
  if (tensor.data().empty())
    return tensor;
  if (isFloat(dtype))
    packFloats(tensor, isHalf(dtype));
  else
    withInteger(dtype, [&]<typename T>(T) { packIntegers<T>(tensor); });
  return tensor;
}

Result<std::string> unpack(const TensorSpec &spec, proto::Tensor tensor) {
  size_t received = tensor.data().size();
  std::optional<std::string> bytes;
  if (tensor.has_gap_bits()) {
    if (spec.dtype == DType::Bool && !tensor.has_bits() && tensor.gap_bits() - 1 < kMaxBits)
      bytes = unpackGaps(tensor.data(), tensor.gap_bits(), spec.bytes());
  } else if (!tensor.has_bits() || (!isFloat(spec.dtype) && tensor.bits() <= kMaxBits)) {
    size_t size = tensor.has_bits() ? packedBytes(spec.elements(), tensor.bits()) : spec.bytes();
    if (tensor.compressed())
      bytes = decompress(tensor.data(), size);
    else if (received == size)
      bytes = std::move(*tensor.mutable_data());
  }
  if (!bytes)
    return systemFailure("transfer {} has {} bytes, which is not a {}", tensor.transfer(), received,
                         describe(spec));
  if (tensor.compressed() && isHalf(spec.dtype))
    return transposed(*bytes, 2);
  if (tensor.has_bits())
    withInteger(spec.dtype, [&]<typename T>(T) {
      bytes = widen<T>(std::move(*bytes), spec.elements(), tensor.bits(), tensor.minimum());
    });
  return std::move(*bytes);
}

} // namespace neb
