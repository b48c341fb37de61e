#include "support/MappedFile.h"

#include "support/Files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

namespace neb {

Result<MappedFile> MappedFile::open(const std::filesystem::path &path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  Descriptor descriptor(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat facts{};
  if (!descriptor || fstat(descriptor.get(), &facts) != 0)
    return badInput("{}: cannot read the file: {}", path.string(), lastSystemError());
  if (!S_ISREG(facts.st_mode))
    return badInput("{}: is not a regular file", path.string());

  MappedFile file;
  file.size = facts.st_size;
  if (file.size == 0)
    return file;
  void *address = mmap(nullptr, file.size, PROT_READ, MAP_PRIVATE, descriptor.get(), 0);
  if (address == MAP_FAILED)
    return systemFailure("{}: cannot map the file: {}", path.string(), lastSystemError());
  file.start.reset(static_cast<std::byte *>(address),
                   [size = file.size](std::byte *start) { munmap(start, size); });
  return file;
}

void MappedFile::evict() const {
  if (start)
    madvise(start.get(), size, MADV_DONTNEED);
}

} // namespace neb
