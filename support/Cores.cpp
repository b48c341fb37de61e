#include "support/Cores.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <sstream>
#include <thread>

namespace neb {
namespace {

namespace fs = std::filesystem;

bool lists(const std::string &names, const std::string &name) {
  return ("," + names + ",").find("," + name + ",") != std::string::npos;
}

/// The process's group that governs CPU time, by the type of its file system.
std::map<std::string, fs::path> readGroups(const fs::path &process) {
  std::map<std::string, fs::path> groups;
  std::ifstream lines(process / "cgroup");
  for (std::string id, controllers, path; std::getline(lines, id, ':') &&
                                          std::getline(lines, controllers, ':') &&
                                          std::getline(lines, path);)
    if (controllers.empty() || lists(controllers, "cpu"))
      groups[controllers.empty() ? "cgroup2" : "cgroup"] = path;
  return groups;
}

/// No limit is written "max" in version 2, and -1 in version 1.
std::optional<int> quotaOf(const fs::path &group) {
  int64_t quota = 0, period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0)
    return std::nullopt;
  return int(std::max<int64_t>(quota / period, 1));
}

} // namespace

std::optional<int> coreQuota(const fs::path &process) {
  std::map<std::string, fs::path> groups = readGroups(process);
  std::optional<int> least;
  std::ifstream mounts(process / "mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    // ID PARENT DEVICE ROOT PLACE OPTIONS... - TYPE SOURCE OPTIONS
    std::istringstream words(line);
    std::string word, root, place, type, options;
    words >> word >> word >> word >> root >> place;
    while (words >> word && word != "-") {
    }
    words >> type >> word >> options;
    if (!groups.contains(type) || (type == "cgroup" && !lists(options, "cpu")))
      continue;
    // A container sees only its own part of the tree, and each group on the way down may limit it.
    fs::path group = place;
    for (const fs::path &part : "." / groups[type].lexically_relative(root))
      if (std::optional<int> quota = quotaOf(group /= part))
        least = std::min(least.value_or(*quota), *quota);
  }
  return least;
}

int usableCores() {
  cpu_set_t allowed;
  int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                  ? CPU_COUNT(&allowed)
                  : std::max(1, int(std::thread::hardware_concurrency()));
  return std::min(cores, coreQuota().value_or(cores));
}

} // namespace neb
