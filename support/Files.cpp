#include "support/Files.h"

#include "support/MappedFile.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace neb {
namespace {

namespace fs = std::filesystem;

fs::path partialPath(fs::path path) { return path += ".partial"; }

tl::unexpected<Error> cannotWrite(const fs::path &path) {
  return systemFailure("{}: cannot write the file: {}", path.string(), lastSystemError());
}

} // namespace

std::string lastSystemError() { return std::generic_category().message(errno); }

Descriptor::~Descriptor() {
  if (number >= 0)
    close(number);
}

bool Descriptor::writeAt(size_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    ssize_t written = pwrite(number, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (written < 0 && errno == EINTR)
      continue;
    if (written < 0)
      return false;
    bytes = bytes.subspan(written);
    offset += written;
  }
  return true;
}

Result<std::string> readFile(const fs::path &path, size_t maxBytes) {
  NEB_ASSIGN(MappedFile file, MappedFile::open(path));
  if (file.bytes().size() > maxBytes)
    return badInput("{}: has {} bytes, and the limit for such a file is {}", path.string(),
                    file.bytes().size(), maxBytes);
  return std::string(asText(file.bytes()));
}

Status createFolder(const fs::path &folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error == std::errc::no_space_on_device)
    return systemFailure("{}: cannot create the folder: {}", folder.string(), error.message());
  if (error)
    return badInput("{}: cannot create the folder: {}", folder.string(), error.message());
  return {};
}

Status removeAll(const fs::path &path) {
  std::error_code error;
  fs::remove_all(path, error);
  if (error)
    return systemFailure("{}: cannot remove it: {}", path.string(), error.message());
  return {};
}

Status linkOrCopy(const std::filesystem::path &from, const std::filesystem::path &to) {
  std::error_code error;
  std::filesystem::create_hard_link(std::filesystem::canonical(from, error), to, error);
  if (error && !std::filesystem::copy_file(from, to, error))
    return systemFailure("{}: cannot copy it to {}: {}", from.string(), to.string(),
                         error.message());
  return {};
}

Status renameDurably(const fs::path &from, const fs::path &to) {
  if (::rename(from.c_str(), to.c_str()) != 0)
    return cannotWrite(to);
  fs::path parent = to.has_parent_path() ? to.parent_path() : ".";
  Descriptor folder(open(parent.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some network file systems cannot sync a folder, and say so with EINVAL.
  if (!folder || (fsync(folder.get()) != 0 && errno != EINVAL))
    return cannotWrite(to);
  return {};
}

Result<AtomicFile> AtomicFile::create(const fs::path &path, FileAccess access) {
  // A leftover from a crash would keep its old permissions.
  unlink(partialPath(path).c_str());
  Descriptor descriptor(open(partialPath(path).c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                             access == FileAccess::OwnerOnly ? 0600 : 0666));
  if (!descriptor)
    return cannotWrite(path);
  return AtomicFile(path, std::move(descriptor));
}

AtomicFile::~AtomicFile() {
  if (descriptor)
    unlink(partialPath(path).c_str());
}

Status AtomicFile::append(std::span<const std::byte> bytes) {
  NEB_TRY(writeAt(appended, bytes));
  appended += bytes.size();
  return {};
}

Status AtomicFile::writeAt(size_t offset, std::span<const std::byte> bytes) {
  if (!descriptor.writeAt(offset, bytes))
    return cannotWrite(path);
  return {};
}

Status AtomicFile::resize(size_t bytes) {
  if (ftruncate(descriptor.get(), static_cast<off_t>(bytes)) != 0)
    return cannotWrite(path);
  return {};
}

Status AtomicFile::commit() {
  if (fsync(descriptor.get()) != 0)
    return cannotWrite(path);
  NEB_TRY(renameDurably(partialPath(path), path));
  descriptor = Descriptor();
  return {};
}

Status writeFile(const fs::path &path, std::string_view contents, FileAccess access) {
  NEB_ASSIGN(AtomicFile file, AtomicFile::create(path, access));
  NEB_TRY(file.append(asBytes(contents)));
  return file.commit();
}

} // namespace neb
