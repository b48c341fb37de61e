// Reading small files whole, and writing files so that a crash never leaves half of one.
#pragma once

#include "support/Error.h"

#include <cstddef>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace neb {

inline std::span<const std::byte> asBytes(std::string_view text) {
  return std::as_bytes(std::span(text));
}

inline std::string_view asText(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char *>(bytes.data()), bytes.size()};
}

/// Takes a tensor's or a file's bytes in order, piece by piece.
using ByteSink = std::function<Status(std::span<const std::byte>)>;

/// How many elements of a tensor are read or made at a time.
constexpr int64_t kPieceElements = int64_t{1} << 20;

/// What `errno` says, such as "No space left on device".
std::string lastSystemError();

/// Owns a file descriptor.
class Descriptor {
public:
  explicit Descriptor(int number = -1) : number(number) {}
  Descriptor(Descriptor &&other) noexcept : number(std::exchange(other.number, -1)) {}
  Descriptor &operator=(Descriptor other) noexcept {
    std::swap(number, other.number);
    return *this;
  }
  ~Descriptor();

  int get() const { return number; }
  int release() { return std::exchange(number, -1); }
  explicit operator bool() const { return number >= 0; }

  /// Writes all of `bytes` at `offset`, or returns false and sets `errno`.
  bool writeAt(size_t offset, std::span<const std::byte> bytes) const;

private:
  int number;
};

/// A missing, unreadable or oversized file is bad input.
Result<std::string> readFile(const std::filesystem::path &path, size_t maxBytes = size_t{1} << 30);

/// Creates `folder` and its parents, if need be.
Status createFolder(const std::filesystem::path &folder);

/// Removes a file, or a folder with all that it holds. One that is not there is no fault.
Status removeAll(const std::filesystem::path &path);

/// Renames a file or folder, and returns once the new name would survive a power cut.
Status renameDurably(const std::filesystem::path &from, const std::filesystem::path &to);

/// Gives a file that never changes a second name, or else a copy.
Status linkOrCopy(const std::filesystem::path &from, const std::filesystem::path &to);

enum class FileAccess { Usual, OwnerOnly };

/// A file that appears under its name, whole, at `commit`. Until then it is `<name>.partial`,
/// which goes away with this object.
class AtomicFile {
public:
  static Result<AtomicFile> create(const std::filesystem::path &path,
                                   FileAccess access = FileAccess::Usual);
  AtomicFile(AtomicFile &&) = default;
  ~AtomicFile();

  Status append(std::span<const std::byte> bytes);
  /// Gaps read as zeros. This does not move the place at which `append` writes.
  Status writeAt(size_t offset, std::span<const std::byte> bytes);
  Status resize(size_t bytes);
  Status commit();

private:
  AtomicFile(std::filesystem::path path, Descriptor descriptor)
      : path(std::move(path)), descriptor(std::move(descriptor)) {}

  std::filesystem::path path;
  Descriptor descriptor;
  size_t appended = 0;
};

/// Replaces the file at `path` atomically.
Status writeFile(const std::filesystem::path &path, std::string_view contents,
                 FileAccess access = FileAccess::Usual);

} // namespace neb
