#include "tools/neb-compile/ThisMachine.h"

#include "backends/HostSpeed.h"
#include "passes/Cost.h"
#include "support/Files.h"

#include <llvm/Support/Threading.h>
#include <llvm/TargetParser/Host.h>
#include <nlohmann/json.hpp>

#include <cmath>

namespace neb {
namespace {

namespace fs = std::filesystem;

fs::path cacheFolder() {
  for (auto [variable, rest] :
       {std::pair("NEBULA_CACHE_DIR", ""), {"XDG_CACHE_HOME", "nebula"}, {"HOME", ".cache/nebula"}})
    if (const char *value = std::getenv(variable); value && *value)
      return fs::path(value) / rest;
  return {};
}

/// Measured once for each kind of processor, so that a machine always makes the same plans.
double threadSpeed() {
  fs::path folder = cacheFolder();
  fs::path file = folder / "speeds" / llvm::sys::getHostCPUName().str();
  double speed = 0;
  if (!llvm::StringRef(readFile(file).value_or("")).trim().getAsDouble(speed) && speed > 0)
    return speed;
  speed =
      std::clamp(std::round(100 * measureThreadFlops() / kNominalThreadFlops) / 100, 0.01, 100.0);
  if (!folder.empty() && createFolder(file.parent_path()))
    std::ignore = writeFile(file, fmt::format("{}\n", speed));
  return speed;
}

std::optional<double> plannedSpeed(const nlohmann::json &plan, const std::string &name) {
  if (plan.contains("clouds"))
    for (const nlohmann::json &cloud : plan["clouds"])
      if (cloud.contains("name") && cloud["name"] == name && cloud.contains("speed") &&
          cloud["speed"].is_number() && cloud["speed"] > 0)
        return cloud["speed"];
  return std::nullopt;
}

} // namespace

void assumeSpeeds(job::Job &job, const fs::path &folder) {
  auto plan = nlohmann::json::parse(
      folder.empty() ? "" : readFile(folder / "plan.json").value_or(""), nullptr, false);
  bool hasOwners =
      llvm::any_of(job.clouds, [](const job::Cloud &cloud) { return !cloud.publicKey.empty(); });
  for (job::Cloud &cloud : job.clouds) {
    if (!cloud.speed)
      cloud.speed = plannedSpeed(plan, cloud.name);
    if (cloud.speed || hasOwners || cloud.device != "cpu" || !cloud.target.empty())
      continue;
    int64_t cores = llvm::hardware_concurrency().compute_thread_count();
    cloud.speed = threadSpeed() * (cloud.threads ? 1 : speedUpOf(cores) / speedUpOf(kUsualThreads));
  }
}

} // namespace neb
