// A file read through the page cache, so that its size costs no memory of our own.
#pragma once

#include "support/Error.h"

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

namespace neb {

/// A read-only mapping. Copies share it, and its bytes stay put until the last copy goes.
class MappedFile {
public:
  /// A missing or unreadable file is bad input.
  static Result<MappedFile> open(const std::filesystem::path &path);

  std::span<const std::byte> bytes() const { return {start.get(), size}; }

  /// Takes the pages read so far out of this process's resident set. They stay readable.
  void evict() const;

private:
  std::shared_ptr<std::byte> start;
  size_t size = 0;
};

} // namespace neb
