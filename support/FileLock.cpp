#include "support/FileLock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

namespace neb {
namespace {

bool isNamed(const Descriptor &descriptor, const std::filesystem::path &file) {
  struct stat opened{}, named{};
  return fstat(descriptor.get(), &opened) == 0 && stat(file.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

} // namespace

Result<std::optional<FileLock>> FileLock::tryLock(const std::filesystem::path &file) {
  for (;;) {
    // NFS grants an exclusive lock only on a file that is open for writing.
    Descriptor descriptor(open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
    if (!descriptor)
      return tl::unexpected(Error{errno == ENOSPC ? ExitStatus::Failure : ExitStatus::BadInput,
                                  fmt::format("{}: cannot write to this folder: {}",
                                              file.parent_path().string(), lastSystemError())});
    bool isLocked = flock(descriptor.get(), LOCK_EX | LOCK_NB) == 0;
    if (!isLocked && errno == EWOULDBLOCK)
      return std::nullopt;
    // A file system without locks is no reason to refuse. But the last holder may have removed
    // the file since it was opened here, and a lock on that one keeps nobody out.
    if (!isLocked || isNamed(descriptor, file))
      return FileLock(file, std::move(descriptor));
  }
}

void FileLock::release() {
  if (descriptor)
    unlink(file.c_str());
  descriptor = Descriptor();
}

} // namespace neb
