// The safetensors format, in which Nebula keeps weights, data, checkpoints and predictions.
#pragma once

#include "support/Error.h"
#include "support/Files.h"
#include "support/MappedFile.h"
#include "support/TensorSpec.h"

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace neb {

/// The format's name for a type, such as "F32" or "BOOL".
std::string_view dtypeName(DType dtype);
std::optional<DType> parseDType(std::string_view name);

/// For messages: `F32[32, 64]`.
std::string describe(const TensorSpec &spec);

/// The size of `spec`, or nothing if a dimension is negative or the product overflows.
std::optional<size_t> checkedBytes(const TensorSpec &spec);

/// A tensor inside a mapped file. Its bytes need not be aligned.
struct TensorView {
  TensorSpec spec;
  std::span<const std::byte> bytes;
  /// The file has U16, U32 or U64, and `spec` the signed type of that width.
  bool isUnsigned = false;
};

/// Only users' data may hold unsigned integers of over 8 bits, since nothing computes with them.
enum class WideUnsigned { Refused, Allowed };

using TensorMetadata = std::map<std::string, std::string>;

class SafetensorsFile {
public:
  /// Maps the file and checks its header. Any fault is bad input.
  static Result<SafetensorsFile> open(const std::filesystem::path &path,
                                      WideUnsigned wide = WideUnsigned::Refused);

  const std::filesystem::path &path() const { return filePath; }
  const std::map<std::string, TensorView, std::less<>> &tensors() const { return views; }
  const TensorMetadata &metadata() const { return notes; }

  /// Null if the file has no such tensor.
  const TensorView *find(std::string_view name) const;

  /// See `MappedFile::evict`.
  void evict() const { file.evict(); }

private:
  Status readHeader(WideUnsigned wide);

  std::filesystem::path filePath;
  MappedFile file;
  std::map<std::string, TensorView, std::less<>> views;
  TensorMetadata notes;
};

struct NamedSpec {
  std::string name;
  TensorSpec spec;
};

/// Streams tensors to a file that appears at `commit`. Fill it with `append` or with `writeAt`.
class SafetensorsWriter {
public:
  static Result<SafetensorsWriter> create(const std::filesystem::path &path,
                                          std::span<const NamedSpec> tensors,
                                          const TensorMetadata &metadata = {},
                                          FileAccess access = FileAccess::Usual);

  /// Takes the tensors' bytes in the order given to `create`, in pieces of any size.
  Status append(std::span<const std::byte> bytes);

  /// Writes into the tensor at index `tensor`. What is never written reads as zeros.
  Status writeAt(size_t tensor, size_t byteOffset, std::span<const std::byte> bytes);

  /// Fails if `append` was used and gave too little.
  Status commit();

private:
  SafetensorsWriter(AtomicFile file, std::vector<size_t> bounds)
      : file(std::move(file)), bounds(std::move(bounds)) {}

  AtomicFile file;
  std::vector<size_t> bounds; ///< Where each tensor starts in the file, and then the file's end.
  size_t appended = 0;
};

} // namespace neb
