#include "runtime/checkpoint/StepLog.h"

#include "runtime/checkpoint/JsonFile.h"

#include <fcntl.h>
#include <unistd.h>

#include <fstream>

namespace neb {

tl::unexpected<Error> StepLog::failure() const {
  return systemFailure("{}: cannot write the file: {}", path.string(), lastSystemError());
}

void StepLog::append(std::string_view line) {
  std::scoped_lock lock(mutex);
  pending.append(line).push_back('\n');
  std::ignore = flush();
}

Status StepLog::flush() {
  if (pending.empty())
    return {};
  if (!file) {
    file = Descriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
    if (!file)
      return failure();
    writtenBytes = lseek(file.get(), 0, SEEK_END);
  }
  if (!file.writeAt(writtenBytes, asBytes(pending))) {
    tl::unexpected<Error> error = failure();
    // Readers must not meet half a line.
    std::ignore = ftruncate(file.get(), off_t(writtenBytes));
    return error;
  }
  writtenBytes += pending.size();
  pending.clear();
  return {};
}

Status StepLog::sync() {
  Descriptor copy;
  {
    std::scoped_lock lock(mutex);
    NEB_TRY(flush());
    if (!file)
      return {};
    copy = Descriptor(dup(file.get()));
  }
  // The lock is not held, so training need not wait for the disk.
  if (fsync(copy.get()) != 0)
    return failure();
  return {};
}

void StepLog::forEach(const std::function<bool(const std::string &)> &visit) const {
  std::ifstream stream(path);
  for (std::string line; std::getline(stream, line) && !stream.eof();)
    if (!visit(line))
      break;
}

Status StepLog::cutAfter(int64_t step) {
  auto isKept = [&](std::string_view line) {
    return member<int64_t>(Json::parse(line, nullptr, false), "step").value_or(INT64_MAX) <= step;
  };
  std::scoped_lock lock(mutex);
  size_t keptPending = 0;
  for (size_t end = 0; (end = pending.find('\n', keptPending)) != std::string::npos &&
                       isKept(pending.substr(keptPending, end - keptPending));)
    keptPending = end + 1;
  pending.resize(keptPending);

  file = Descriptor(); // The stash may have put another file in its place.
  writtenBytes = 0;
  forEach([&](const std::string &line) {
    bool kept = isKept(line);
    writtenBytes += kept ? line.size() + 1 : 0;
    return kept;
  });
  if (truncate(path.c_str(), off_t(writtenBytes)) != 0 && errno != ENOENT)
    return failure();
  return {};
}

} // namespace neb
