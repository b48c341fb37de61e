#include "runtime/checkpoint/CheckpointStore.h"

#include "runtime/checkpoint/JsonFile.h"
#include "runtime/format/Versions.h"
#include "support/Sha256.h"

#include <algorithm>
#include <cassert>
#include <charconv>

namespace neb {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "step-";
constexpr const char *kStateFile = "state.json";
/// A checkpoint is here while it is written or removed.
constexpr const char *kScratchFolder = ".partial";
/// And here while it arrives from another cloud.
constexpr const char *kCopyFolder = ".arriving";

constexpr std::array kFiles = {"weights.safetensors", "optimizer.safetensors", kStateFile,
                               kBestWeightsFile};
using TensorFile = std::pair<Variables::Kind, const char *>;
constexpr TensorFile kTensorFiles[] = {{proto::Variable::WEIGHT, kFiles[0]},
                                       {proto::Variable::OPTIMIZER_STATE, kFiles[1]}};

template <typename T>
std::optional<T> parseInteger(std::string_view text, int base) {
  T value = 0;
  const char *begin = std::to_address(text.begin()), *end = std::to_address(text.end());
  auto [stop, error] = std::from_chars(begin, end, value, base);
  return error == std::errc() && stop == end ? std::optional(value) : std::nullopt;
}

fs::path stepFolder(const fs::path &folder, int64_t step) {
  return folder / fmt::format("{}{}", kPrefix, step);
}

/// What the saved tensors are, for those that are more than a weight of the job's one model.
Json describeTensors(const proto::Bundle &bundle) {
  Json tensors = Json::array();
  for (const proto::Variable &variable : bundle.variables()) {
    if (std::ranges::count(kTensorFiles, variable.kind(), &TensorFile::first) == 0)
      continue;
    Json entry = {{"name", variable.name()}};
    for (auto [key, text] : {std::pair("role", &variable.role()),
                             {"of", &variable.of()},
                             {"model", &variable.model()}})
      if (!text->empty())
        entry[key] = *text;
    if (entry.size() > 1)
      tensors.push_back(std::move(entry));
  }
  return tensors;
}

Json describe(const Standing &standing) {
  return {{"score", standing.score},
          {"step", standing.bestStep},
          {"value", standing.bestValue},
          {"judged_step", standing.judgedStep},
          {"misses", standing.misses}};
}

std::vector<const char *> tensorFilesOf(Json &state) {
  std::vector<const char *> names = {kFiles[0], kFiles[1]};
  if (state["sha256"].contains(kBestWeightsFile))
    names.push_back(kBestWeightsFile);
  return names;
}

} // namespace

std::vector<int64_t> stepsIn(const fs::path &folder) {
  std::vector<int64_t> steps;
  std::error_code missing;
  for (const auto &entry : fs::directory_iterator(folder, missing)) {
    std::string name = entry.path().filename();
    if (!name.starts_with(kPrefix))
      continue;
    if (auto step = parseInteger<int32_t>(name.substr(kPrefix.size()), 10); step > 0)
      steps.push_back(*step);
  }
  std::ranges::sort(steps);
  return steps;
}

std::vector<SavedCheckpoint> listCheckpoints(const fs::path &folder) {
  std::vector<SavedCheckpoint> found;
  for (int64_t step : stepsIn(folder)) {
    Json state = readJson(stepFolder(folder, step) / kStateFile);
    auto history = parseInteger<uint64_t>(member<std::string>(state, "history").value_or(""), 16);
    if (!history || member<int64_t>(state, "version") != kRunFolderVersion ||
        member<int64_t>(state, "step") != step)
      continue;
    SavedCheckpoint checkpoint{stepFolder(folder, step),
                               {step, *history},
                               member<std::string>(state, "plan_hash").value_or(""),
                               member<std::string>(state, "cloud").value_or("")};
    checkpoint.isEnough = member<bool>(state, "sites_may_leave").value_or(false);
    for (const Json &cloud : state["clouds"])
      if (cloud.is_string())
        checkpoint.clouds.push_back(cloud.get<std::string>());
    if (std::ranges::count(checkpoint.clouds, checkpoint.cloud) > 0)
      found.push_back(std::move(checkpoint));
  }
  return found;
}

Status verifyCheckpoint(const fs::path &checkpoint) {
  Json state = readJson(checkpoint / kStateFile);
  for (const char *name : tensorFilesOf(state)) {
    NEB_ASSIGN(std::string digest, sha256OfFile(checkpoint / name));
    if (member<std::string>(state["sha256"], name) != digest)
      return badInput("{}: has changed since it was saved", (checkpoint / name).string());
  }
  return {};
}

Result<std::vector<SafetensorsFile>> openCheckpoint(const fs::path &checkpoint) {
  std::vector<SafetensorsFile> files;
  for (auto [kind, name] : kTensorFiles) {
    NEB_ASSIGN(files.emplace_back(), SafetensorsFile::open(checkpoint / name));
  }
  return files;
}

Standing readStanding(const fs::path &checkpoint) {
  Json state = readJson(checkpoint / kStateFile);
  const Json &best = state["best"];
  return {member<std::string>(best, "score").value_or(""),
          member<int64_t>(best, "step").value_or(0),
          member<double>(best, "value").value_or(0),
          member<int64_t>(best, "judged_step").value_or(0),
          member<int64_t>(best, "misses").value_or(0),
          member<int64_t>(state, "step").value_or(0)};
}

Standing CheckpointStore::standingAt(int64_t step, const std::string &score) const {
  Standing saved = score.empty() ? Standing() : readStanding(pathOf(step));
  return saved.score == score ? saved : Standing{score};
}

Status CheckpointStore::amend(int64_t step, const Standing &standing) {
  Json state = readJson(pathOf(step) / kStateFile);
  if (state.is_null())
    return systemFailure("{}: cannot be read", (pathOf(step) / kStateFile).string());
  state["best"] = describe(standing);
  return writeJson(pathOf(step) / kStateFile, state);
}

Result<std::string> CheckpointStore::linkBestWeights() const {
  int64_t best = draftedStanding.bestStep;
  for (Progress held : list()) {
    fs::path checkpoint = pathOf(held.step);
    if (held.step != best && readStanding(checkpoint).bestStep != best)
      continue;
    const char *name = held.step == best ? kFiles[0] : kBestWeightsFile;
    NEB_TRY(linkOrCopy(checkpoint / name, folder / kScratchFolder / kBestWeightsFile));
    return member<std::string>(readJson(checkpoint / kStateFile)["sha256"], name).value_or("");
  }
  return systemFailure("{}: the weights of step {}, the best so far, are gone", folder.string(),
                       best);
}

fs::path CheckpointStore::pathOf(int64_t step) const { return stepFolder(folder, step); }

std::vector<Progress> CheckpointStore::list() const {
  std::vector<Progress> found;
  for (const SavedCheckpoint &held : listCheckpoints(folder))
    if (held.planHash == bundle.plan_hash() && held.cloud == cloudName)
      found.push_back(held.progress);
  return found;
}

Status CheckpointStore::draft(Progress progress, const TensorSource &writeTensors,
                              Standing standing, const TensorSource &writeBest) {
  assert(progress.step > 0 && draftFiles.empty() && "each draft is committed before the next");
  drafted = progress;
  draftedStanding = std::move(standing);
  return cleanUp(writeDraft(writeTensors, writeBest));
}

Status CheckpointStore::commit() { return cleanUp(completeDraft()); }

Status CheckpointStore::cleanUp(Status status) {
  if (!status) {
    draftFiles.clear();
    copyFiles.clear();
    std::ignore = removeAll(folder / kScratchFolder);
    std::ignore = removeAll(folder / kCopyFolder);
  }
  return status;
}

Status CheckpointStore::writeDraft(const TensorSource &writeTensors,
                                   const TensorSource &writeBest) {
  draftFiles.clear();
  NEB_TRY(removeAfter(drafted.step - 1));
  NEB_TRY(createFolder(folder / kScratchFolder));
  for (auto [kind, name] : kTensorFiles) {
    NEB_ASSIGN(SafetensorsWriter file, writeTensors(kind, folder / kScratchFolder / name));
    draftFiles.push_back(std::move(file));
  }
  if (writeBest) {
    NEB_ASSIGN(SafetensorsWriter file,
               writeBest(proto::Variable::WEIGHT, folder / kScratchFolder / kBestWeightsFile));
    draftFiles.push_back(std::move(file));
  }
  return {};
}

Status CheckpointStore::completeDraft() {
  assert(draftFiles.size() >= std::size(kTensorFiles) && "nothing uses the store between halves");
  bool hasBest = draftFiles.size() > std::size(kTensorFiles);
  for (SafetensorsWriter &file : draftFiles)
    NEB_TRY(file.commit());
  draftFiles.clear();

  Json state = {{"version", kRunFolderVersion},
                {"step", drafted.step},
                {"history", fmt::format("{:016x}", drafted.history)},
                {"plan_hash", bundle.plan_hash()},
                {"cloud", cloudName}};
  for (const proto::Cloud &cloud : bundle.clouds())
    state["clouds"].push_back(cloud.name());
  state["model"] = std::map<std::string, std::string>(bundle.model().begin(), bundle.model().end());
  state["tensors"] = describeTensors(bundle);
  if (bundle.sites_may_leave())
    state["sites_may_leave"] = true;
  for (auto [kind, name] : kTensorFiles) {
    NEB_ASSIGN(state["sha256"][name], sha256OfFile(folder / kScratchFolder / name));
  }
  if (int64_t best = draftedStanding.bestStep; best > 0) {
    state["best"] = describe(draftedStanding);
    if (best < drafted.step) {
      NEB_ASSIGN(state["sha256"][kBestWeightsFile],
                 hasBest ? sha256OfFile(folder / kScratchFolder / kBestWeightsFile)
                         : linkBestWeights());
    }
  }
  NEB_TRY(writeJson(folder / kScratchFolder / kStateFile, state));
  return renameDurably(folder / kScratchFolder, pathOf(drafted.step));
}

Result<std::vector<MappedFile>> CheckpointStore::open(int64_t step) const {
  std::vector<MappedFile> files;
  Json state = readJson(pathOf(step) / kStateFile);
  for (const char *name : std::span(kFiles).first(tensorFilesOf(state).size() + 1)) {
    NEB_ASSIGN(files.emplace_back(), MappedFile::open(pathOf(step) / name));
  }
  return files;
}

Status CheckpointStore::addPiece(size_t file, size_t offset, std::span<const std::byte> bytes) {
  return cleanUp(writePiece(file, offset, bytes));
}

Status CheckpointStore::adoptPieces(int64_t step) { return cleanUp(completeCopy(step)); }

Status CheckpointStore::writePiece(size_t file, size_t offset, std::span<const std::byte> bytes) {
  if (file == 0 && offset == 0) {
    copyFiles.clear();
    NEB_TRY(removeAll(folder / kCopyFolder));
    NEB_TRY(createFolder(folder / kCopyFolder));
  }
  if (offset == 0 && file == copyFiles.size() && file < kFiles.size()) {
    NEB_ASSIGN(AtomicFile created, AtomicFile::create(folder / kCopyFolder / kFiles[file]));
    copyFiles.push_back(std::move(created));
  }
  if (file >= copyFiles.size())
    return systemFailure("{}: an earlier part of the copy is missing", folder.string());
  return copyFiles[file].append(bytes);
}

Status CheckpointStore::completeCopy(int64_t step) {
  for (AtomicFile &file : copyFiles)
    NEB_TRY(file.commit());
  copyFiles.clear();
  NEB_TRY(verifyCheckpoint(folder / kCopyFolder));
  if (Json state = readJson(folder / kCopyFolder / kStateFile);
      std::exchange(state["cloud"], cloudName) != cloudName)
    NEB_TRY(writeJson(folder / kCopyFolder / kStateFile, state));
  NEB_TRY(removeAfter(step - 1));
  NEB_TRY(renameDurably(folder / kCopyFolder, pathOf(step)));
  for (int64_t held : stepsIn(folder))
    if (held < step)
      NEB_TRY(remove(held));
  return {};
}

Status CheckpointStore::load(int64_t step, Variables &variables) const {
  for (auto [kind, name] : kTensorFiles)
    NEB_TRY(variables.load(kind, pathOf(step) / name));
  return {};
}

Status CheckpointStore::setAside(int64_t step, std::string_view reason) {
  fs::path place = folder / fmt::format("{}-{}", reason, step);
  NEB_TRY(removeAll(place));
  return renameDurably(pathOf(step), place);
}

Status CheckpointStore::remove(int64_t step) {
  NEB_TRY(removeAll(folder / kScratchFolder));
  NEB_TRY(renameDurably(pathOf(step), folder / kScratchFolder));
  return removeAll(folder / kScratchFolder);
}

Status CheckpointStore::removeAfter(int64_t step) {
  for (int64_t held : stepsIn(folder))
    if (held > step)
      NEB_TRY(remove(held));
  return removeAll(folder / kScratchFolder);
}

} // namespace neb
