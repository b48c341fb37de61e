#include "driver/ThisMachine.h"

#include "backends/HostSpeed.h"

#include "support/Cores.h"
#include "support/Files.h"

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

/// The speed that a plan took for a cloud whose job stated none.
std::optional<double> assumedSpeed(const nlohmann::json &plan, size_t id, const std::string &name) {
  auto field = [&](std::string_view list, std::string_view key) {
    nlohmann::json::json_pointer pointer(fmt::format("/{}/{}/{}", list, id, key));
    return plan.contains(pointer) ? plan[pointer] : nlohmann::json();
  };
  nlohmann::json speed = field("clouds", "speed");
  if (field("clouds", "name") != name || !field("job/cloud", "speed").is_null() ||
      !speed.is_number() || speed <= 0)
    return std::nullopt;
  return speed;
}

} // namespace

void assumeSpeeds(job::Job &job, const fs::path &earlierPlan) {
  if (llvm::any_of(job.clouds, [](const job::Cloud &cloud) { return !cloud.publicKey.empty(); }))
    return;
  auto plan = nlohmann::json::parse(readFile(earlierPlan).value_or(""), nullptr, false);
  for (auto [id, cloud] : llvm::enumerate(job.clouds)) {
    bool namesProcessor = !cloud.target.empty() && cloud.target != "portable";
    if (cloud.speed || !traitsOf(job.targetOf(cloud)).isHost || namesProcessor)
      continue;
    cloud.speed = assumedSpeed(plan, id, cloud.name);
    if (cloud.speed)
      continue;
    int64_t cores = usableCores();
    cloud.speed = threadSpeed() * (cloud.threads ? 1 : speedUpOf(cores) / speedUpOf(0));
  }
}

} // namespace neb
