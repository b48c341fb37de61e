// Keeps other processes out of a folder. The lock is on a file, because NFS passes only those to
// its server: a lock on the folder itself would hold on one node alone.
#pragma once

#include "support/Files.h"

#include <optional>

namespace neb {

class FileLock {
public:
  /// Creates `file`, which goes away with the lock. Gives nothing if another process holds it.
  static Result<std::optional<FileLock>> tryLock(const std::filesystem::path &file);
  FileLock(FileLock &&) = default;
  FileLock &operator=(FileLock &&) = default;
  ~FileLock() { release(); }

  void release();
  explicit operator bool() const { return bool(descriptor); }

private:
  FileLock(std::filesystem::path file, Descriptor descriptor)
      : file(std::move(file)), descriptor(std::move(descriptor)) {}

  std::filesystem::path file;
  Descriptor descriptor;
};

} // namespace neb
