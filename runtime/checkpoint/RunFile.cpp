#include "runtime/checkpoint/RunFile.h"

#include "runtime/checkpoint/JsonFile.h"

namespace neb {

std::optional<RunFile> RunFile::read(const std::filesystem::path &folder) {
  Json json = readJson(folder / kRunFile);
  std::optional version = member<int64_t>(json, "version");
  std::optional planHash = member<std::string>(json, "plan_hash");
  std::optional cloud = member<std::string>(json, "cloud");
  if (!version || !planHash || !cloud)
    return std::nullopt;
  RunFile run{*version, *planHash, *cloud, member<uint64_t>(json, "run").value_or(0)};
  for (const auto &[key, text] : json["settings"].items())
    if (text.is_string())
      run.settings[key] = text.get<std::string>();
  run.milestones = {member<int64_t>(json, "common_step").value_or(0),
                    member<int64_t>(json, "finished_step").value_or(0),
                    member<bool>(json, "all_finished").value_or(false),
                    member<int64_t>(json, "healthy_step").value_or(0),
                    member<bool>(json, "diverged").value_or(false)};
  run.leavingPlan = member<std::string>(json, "leaving_plan").value_or("");
  return run;
}

Status RunFile::write(const std::filesystem::path &folder) const {
  Json json = {{"version", version},
               {"plan_hash", planHash},
               {"cloud", cloud},
               {"run", id},
               {"settings", settings},
               {"common_step", milestones.commonStep},
               {"finished_step", milestones.finishedStep},
               {"all_finished", milestones.allFinished},
               {"healthy_step", milestones.healthyStep},
               {"diverged", milestones.hasDiverged}};
  if (!leavingPlan.empty())
    json["leaving_plan"] = leavingPlan;
  return writeJson(folder / kRunFile, json);
}

} // namespace neb
