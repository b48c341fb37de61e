#include "runtime/checkpoint/RunLock.h"

#include <thread>

namespace neb {
namespace {

constexpr const char *kLockFile = ".lock";
constexpr Seconds kPollInterval{0.05};

} // namespace

Result<FileLock> lockRunFolder(const std::filesystem::path &folder) {
  NEB_ASSIGN(std::optional<FileLock> lock, FileLock::tryLock(folder / kLockFile));
  if (!lock)
    return badInput("{}: another neb-run is using this folder; give each cloud its own --out",
                    folder.string());
  return std::move(*lock);
}

void awaitRunFolder(const std::filesystem::path &folder, Seconds limit) {
  for (Seconds waited{}; waited < limit; waited += kPollInterval) {
    if (auto lock = FileLock::tryLock(folder / kLockFile); !lock || *lock)
      return;
    std::this_thread::sleep_for(kPollInterval);
  }
}

} // namespace neb
