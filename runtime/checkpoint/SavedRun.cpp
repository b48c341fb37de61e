#include "runtime/checkpoint/SavedRun.h"

#include "runtime/checkpoint/JsonFile.h"

#include <fmt/format.h>

#include <algorithm>

namespace neb {
namespace {

namespace fs = std::filesystem;

bool isSamePoint(const SavedCheckpoint &first, const SavedCheckpoint &second) {
  return first.progress == second.progress && first.planHash == second.planHash;
}

} // namespace

std::vector<SavedCheckpoint> listAllCheckpoints(const fs::path &runFolder) {
  std::vector<fs::path> places = {runFolder, runFolder / kStashFolder};
  std::error_code missing;
  for (const char *parent : {kMirrorsFolder, kEarlierPlansFolder})
    for (const fs::directory_entry &entry : fs::directory_iterator(runFolder / parent, missing))
      places.push_back(entry.path());
  std::vector<SavedCheckpoint> all;
  for (const fs::path &place : places)
    std::ranges::move(listCheckpoints(place / kCheckpointsFolder), std::back_inserter(all));
  return all;
}

Standing CommonCheckpoint::standing() const {
  Standing latest;
  for (const SavedCheckpoint &checkpoint : checkpoints)
    if (Standing own = readStanding(checkpoint.path); own.judgedStep > latest.judgedStep)
      latest = own;
  return latest;
}

SavedRun::SavedRun(std::span<const fs::path> runFolders) {
  std::multimap<std::pair<int64_t, bool>, SavedCheckpoint, std::greater<>> ordered;
  for (const fs::path &path : runFolders) {
    folders.push_back({path, RunFile::read(path)});
    steps.add(folders.back().run.value_or(RunFile()).milestones);
    std::vector<int64_t> unread = stepsIn(path / kCheckpointsFolder);
    for (const SavedCheckpoint &checkpoint : listAllCheckpoints(path)) {
      bool isOwn = checkpoint.path.parent_path() == path / kCheckpointsFolder;
      if (isOwn) {
        namedClouds.insert(checkpoint.cloud);
        std::erase(unread, checkpoint.progress.step);
      }
      steps.saved.insert(checkpoint.progress.step);
      ordered.emplace(std::pair(checkpoint.progress.step, isOwn), checkpoint);
    }
    for (int64_t step : unread)
      unreadable.emplace(step, path / kCheckpointsFolder);
  }
  for (auto &[rank, checkpoint] : ordered)
    saved.push_back(std::move(checkpoint));
}

uint64_t SavedRun::id() const {
  for (const Folder &folder : folders)
    if (folder.run && folder.run->id != 0)
      return folder.run->id;
  return 0;
}

Status SavedRun::checkIsOneRun() const {
  const Folder *first = nullptr;
  for (const Folder &folder : folders) {
    if (!folder.run || folder.run->id == 0)
      continue;
    first = first ? first : &folder;
    if (folder.run->id != first->run->id)
      return badInput("{} and {} are {}; name the folders of one run", folder.path.string(),
                      first->path.string(),
                      folder.run->planHash == first->run->planHash ? "of two runs of one job"
                                                                   : "runs of different jobs");
  }
  return {};
}

std::vector<std::string> SavedRun::neededClouds(const SavedCheckpoint &like,
                                                const CheckpointQuery &query) const {
  std::vector<std::string> needed = like.clouds;
  std::erase_if(needed, [&](const std::string &cloud) {
    return like.isEnough || query.mayBeAway.contains(cloud) ||
           (query.anyCloud && !namedClouds.contains(cloud));
  });
  return needed.empty() ? std::vector{like.cloud} : needed;
}

Result<SavedCheckpoint> SavedRun::findCopy(const std::string &cloud, const SavedCheckpoint &like,
                                           const CheckpointQuery &query) const {
  std::optional<Error> damage;
  for (const SavedCheckpoint &held : saved) {
    if (held.cloud != cloud || !isSamePoint(held, like))
      continue;
    Status sound = query.checksDigests ? verifyCheckpoint(held.path) : Status();
    if (sound)
      return held;
    damage = damage.value_or(sound.error());
  }
  if (damage)
    return badInput("{}; copy it again", damage->message);
  for (const SavedCheckpoint &held : saved)
    if (held.cloud == cloud && held.progress.step == like.progress.step &&
        held.planHash == like.planHash)
      return badInput("{} and {} are of two runs with different settings", held.path.string(),
                      like.path.string());
  if (!namedClouds.contains(cloud))
    return badInput("the weights of cloud \"{}\" are missing; name its run folder as well", cloud);
  return badInput("cloud \"{}\" has no checkpoint of that step", cloud);
}

Result<CommonCheckpoint> SavedRun::gather(const SavedCheckpoint &like,
                                          const CheckpointQuery &query) const {
  std::vector<std::string> needed = neededClouds(like, query);
  CommonCheckpoint common{like.progress};
  for (const std::string &cloud : like.clouds) {
    if (std::ranges::count(needed, cloud) > 0) {
      NEB_ASSIGN(common.checkpoints.emplace_back(), findCopy(cloud, like, query));
    } else if (like.isEnough || query.mayBeAway.contains(cloud)) {
      auto newest = std::ranges::find_if(saved, [&](const SavedCheckpoint &held) {
        return held.cloud == cloud && held.planHash == like.planHash &&
               ((held.progress.step < like.progress.step && !like.isEnough) ||
                held.progress == like.progress) &&
               (!query.checksDigests || verifyCheckpoint(held.path));
      });
      if (newest != saved.end())
        common.checkpoints.push_back(*newest);
    }
  }
  return common;
}

Result<CommonCheckpoint> SavedRun::choose(const CheckpointQuery &query) const {
  NEB_TRY(checkIsOneRun());
  int64_t lastStep = query.step.value_or(steps.lastUsable());
  std::vector<std::string> passedOver;
  if (!query.step && !saved.empty() && saved.front().progress.step > lastStep)
    passedOver.push_back(fmt::format("the steps after {}: training blew up", lastStep));

  Result<CommonCheckpoint> common;
  // A step may be saved with several histories, or under several plans.
  auto isHeldByAll = [&](int64_t step) {
    for (auto like = saved.begin(); like != saved.end(); ++like) {
      if (like->progress.step != step ||
          std::any_of(saved.begin(), like, std::bind_front(isSamePoint, std::cref(*like))))
        continue;
      common = gather(*like, query);
      if (common)
        return true;
      passedOver.push_back(fmt::format("step {}: {}", step, common.error().message));
    }
    return false;
  };
  if (query.step ? isHeldByAll(*query.step) : steps.choose(isHeldByAll) > 0) {
    int64_t step = common->progress.step;
    // A plan that only some clouds have taken up has the same step as the one before it.
    std::erase_if(passedOver, [prefix = fmt::format("step {}:", step)](const std::string &why) {
      return why.starts_with(prefix);
    });
    noteUnreadable(step + 1, lastStep, passedOver);
    common->passedOver = std::move(passedOver);
    return common;
  }

  noteUnreadable(query.step.value_or(0), lastStep, passedOver);
  if (passedOver.empty())
    return explainAbsence(query);
  return badInput("{} saved in every cloud; {}",
                  query.step ? fmt::format("step {} is not", *query.step) : "no usable step is",
                  passedOver.front());
}

/// These go first, as they are why some cloud seems to lack a step.
void SavedRun::noteUnreadable(int64_t first, int64_t last,
                              std::vector<std::string> &passedOver) const {
  for (const auto &[step, folder] : unreadable)
    if (step >= first && step <= last)
      passedOver.insert(
          passedOver.begin(),
          fmt::format("step {0}: {1}/step-{0}/state.json: is missing or damaged; copy "
                      "it again",
                      step, folder.string()));
}

tl::unexpected<Error> SavedRun::explainAbsence(const CheckpointQuery &query) const {
  if (saved.empty())
    return badInput("{}: has no checkpoint; name the folders that the run had as --out",
                    folders.empty() ? "the run" : folders[0].path.string());
  return badInput("step {} is not saved; the run has {}", query.step.value_or(0),
                  fmt::join(steps.saved.rbegin(), steps.saved.rend(), ", "));
}

std::string SavedRun::describeAsJson(const CheckpointQuery &query) const {
  Result<CommonCheckpoint> chosen = choose(query);
  CommonCheckpoint common = chosen.value_or(CommonCheckpoint());
  Json checkpoints = Json::array();
  for (const SavedCheckpoint &held : common.checkpoints) {
    std::vector<int64_t> later = stepsIn(held.path.parent_path());
    std::erase_if(later, [&](int64_t step) { return step <= held.progress.step; });
    checkpoints.push_back({{"cloud", held.cloud},
                           {"step", held.progress.step},
                           {"path", held.path.string()},
                           {"later_steps", later}});
  }
  std::set<std::string> plans;
  for (const Folder &folder : folders)
    if (folder.run)
      plans.insert({folder.run->planHash, folder.run->leavingPlan});
  plans.erase("");
  return printJsonFile({{"step", common.progress.step},
                        {"plan_hash", chosen ? Json(common.checkpoints[0].planHash) : Json()},
                        {"best_step", common.standing().bestStep},
                        {"misses", common.standing().misses},
                        {"checkpoints", checkpoints},
                        {"passed_over", common.passedOver},
                        {"problem", chosen ? Json() : Json(chosen.error().message)},
                        {"folder_plans", plans},
                        {"has_work", !saved.empty()}});
}

} // namespace neb
