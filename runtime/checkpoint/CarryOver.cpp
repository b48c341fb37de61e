#include "runtime/checkpoint/CarryOver.h"

#include "runtime/checkpoint/JsonFile.h"
#include "runtime/format/BundleFile.h"
#include "support/Sha256.h"

#include <algorithm>
#include <deque>
#include <set>

namespace neb {
namespace {

namespace fs = std::filesystem;

constexpr const char *kStartFolder = "start";
constexpr const char *kStateFile = "state.json";
constexpr const char *kWeightsFile = "weights.safetensors";
constexpr size_t kPieceBytes = size_t{4} << 20;

/// One cloud's checkpoints, read without the bundle that made them.
struct Source {
  Source(const fs::path &runFolder, const Json &state) {
    identity.set_plan_hash(member<std::string>(state, "plan_hash").value_or(""));
    identity.add_clouds()->set_name(member<std::string>(state, "cloud").value_or(""));
    store.emplace(runFolder / kCheckpointsFolder, identity, 0);
  }

  proto::Bundle identity;
  std::optional<CheckpointStore> store;
};

Json anyStateIn(const fs::path &runFolder) {
  std::error_code missing;
  for (const auto &entry : fs::directory_iterator(runFolder / kCheckpointsFolder, missing))
    if (Json state = readJson(entry.path() / kStateFile); state["clouds"].is_array())
      return state;
  return nullptr;
}

Status openSources(std::span<const fs::path> runFolders, std::deque<Source> &sources) {
  std::set<std::string> missing;
  for (const fs::path &folder : runFolders) {
    Json state = anyStateIn(folder);
    if (state.is_null())
      return badInput("{}: holds no checkpoint; name the folders that neb-run had as --out",
                      folder.string());
    if (sources.empty())
      for (const Json &cloud : state["clouds"])
        missing.insert(cloud.is_string() ? cloud.get<std::string>() : "?");
    const proto::Bundle &identity = sources.emplace_back(folder, state).identity;
    if (identity.plan_hash() != sources.front().identity.plan_hash())
      return badInput("{}: is a run of another job than {}", folder.string(),
                      runFolders[0].string());
    missing.erase(identity.clouds(0).name());
  }
  if (!missing.empty())
    return badInput("the run folder of cloud \"{}\" is missing; name that of every cloud",
                    *missing.begin());
  return {};
}

Status checkModel(const fs::path &checkpoint, const ModelIdentity &model) {
  Json state = readJson(checkpoint / kStateFile);
  for (const auto &[key, now] : model) {
    std::string then = member<std::string>(state["model"], key.c_str()).value_or(now);
    if (then == now)
      continue;
    return badInput(
        "{}: {}; give the model and the --set options that the run was compiled with",
        checkpoint.string(),
        key == kWeightsIdentity
            ? "was trained from other weights than those of this job's model"
            : fmt::format("was trained with {} = {}, and this job has {}", key, then, now));
  }
  return {};
}

} // namespace

Status checkTrainedWeights(std::span<const fs::path> checkpoints, const ModelIdentity &model) {
  for (const fs::path &checkpoint : checkpoints) {
    Json state = readJson(checkpoint / kStateFile);
    NEB_ASSIGN(std::string digest, sha256OfFile(checkpoint / kWeightsFile));
    if (member<std::string>(state["sha256"], kWeightsFile) != digest)
      return badInput("{}: has changed since it was saved; copy it again, or choose another --step",
                      (checkpoint / kWeightsFile).string());
    if (member<std::string>(state, "history") !=
        member<std::string>(readJson(checkpoints[0] / kStateFile), "history"))
      return badInput("{} and {} are of two runs with different settings", checkpoint.string(),
                      checkpoints[0].string());
    NEB_TRY(checkModel(checkpoint, model));
  }
  return {};
}

Result<EarlierRun> EarlierRun::open(std::span<const fs::path> runFolders) {
  std::deque<Source> sources;
  NEB_TRY(openSources(runFolders, sources));
  std::map<Progress, size_t> holders;
  for (const Source &source : sources)
    for (Progress held : source.store->list())
      ++holders[held];
  EarlierRun run;
  for (auto [held, count] : holders)
    if (count == sources.size())
      run.progress = held;
  if (run.step() == 0)
    return badInput("the run folders have no checkpoint in common; are they all of one run?");

  for (const Source &source : sources) {
    if (Status sound = source.store->verify(run.step()); !sound)
      return badInput("{}; copy it again, or move {} away to go on from an earlier step",
                      sound.error().message, source.store->pathOf(run.step()).string());
    NEB_ASSIGN(std::vector<SafetensorsFile> files, source.store->openTensors(run.step()));
    for (const auto &[name, tensor] : files.front().tensors())
      run.weightNames.push_back(name);
    std::ranges::move(files, std::back_inserter(run.files));
  }
  run.anyCheckpoint = sources.front().store->pathOf(run.step());
  return run;
}

const TensorView *EarlierRun::find(std::string_view name) const {
  for (const SafetensorsFile &file : files)
    if (const TensorView *tensor = file.find(name))
      return tensor;
  return nullptr;
}

Status EarlierRun::checkNoneDropped(const std::function<bool(const std::string &)> &jobHas) const {
  auto dropped = std::ranges::find_if_not(weightNames, jobHas);
  if (dropped == weightNames.end())
    return {};
  return badInput("the earlier run trained \"{}\", which this job lacks, so its training would be "
                  "lost; export that run, and make the result this job's model",
                  *dropped);
}

Status EarlierRun::checkFits(const proto::Variable &variable) const {
  const TensorView *tensor = find(variable.name());
  if (variable.kind() == proto::Variable::BUFFER && tensor)
    return badInput("the earlier run trained \"{}\", which this job freezes, so its training would "
                    "be lost; export that run, and make the result this job's model",
                    variable.name());
  bool isSaved = variable.kind() == proto::Variable::WEIGHT ||
                 variable.kind() == proto::Variable::OPTIMIZER_STATE;
  if (isSaved && (!tensor || tensor->spec != toSpec(variable.type())))
    return badInput("the earlier run has no {} \"{}\"; a run carries on only with the same model, "
                    "trained weights and optimizer",
                    describe(toSpec(variable.type())), variable.name());
  return {};
}

Result<SafetensorsWriter> EarlierRun::write(const proto::Bundle &bundle, Variables::Kind kind,
                                            const fs::path &path) const {
  std::vector<NamedSpec> tensors;
  for (const proto::Variable &variable : bundle.variables())
    if (variable.kind() == kind)
      tensors.push_back({variable.name(), toSpec(variable.type())});
  NEB_ASSIGN(SafetensorsWriter writer, SafetensorsWriter::create(path, tensors));
  for (const NamedSpec &tensor : tensors) {
    NEB_TRY(writer.append(find(tensor.name)->bytes));
    std::ranges::for_each(files, &SafetensorsFile::evict);
  }
  return writer;
}

Status EarlierRun::carryInto(const fs::path &bundleFolder) const {
  NEB_ASSIGN(proto::Bundle bundle, readBundle(bundleFolder));
  for (const proto::Variable &variable : bundle.variables())
    NEB_TRY(checkFits(variable));
  NEB_TRY(checkModel(anyCheckpoint, {bundle.model().begin(), bundle.model().end()}));
  CheckpointStore start(bundleFolder / kStartFolder, bundle, bundle.cloud());
  NEB_TRY(start.removeAfter(0));
  NEB_TRY(start.draft(progress, std::bind_front(&EarlierRun::write, this, std::cref(bundle))));
  return start.commit();
}

Status seedRun(const fs::path &bundleFolder, const proto::Bundle &bundle, RunFolder &run) {
  CheckpointStore start(bundleFolder / kStartFolder, bundle, bundle.cloud());
  std::vector<Progress> carried = start.list();
  std::error_code ignored;
  if (!fs::exists(bundleFolder / kStartFolder, ignored) || run.milestones().commonStep > 0)
    return {};
  if (carried.empty())
    return badInput("{}: holds no checkpoint of this bundle; copy or compile the bundle again",
                    (bundleFolder / kStartFolder).string());
  int64_t step = carried.back().step;
  NEB_TRY(start.verify(step));
  NEB_ASSIGN(std::vector<MappedFile> files, start.open(step));
  for (size_t index = 0; index < files.size(); ++index) {
    std::span bytes = files[index].bytes();
    for (size_t done = 0; done < bytes.size(); done += kPieceBytes) {
      size_t count = std::min(kPieceBytes, bytes.size() - done);
      NEB_TRY(run.checkpoints().addPiece(index, done, bytes.subspan(done, count)));
      files[index].evict();
    }
  }
  NEB_TRY(run.checkpoints().adoptPieces(step));
  // A peer whose bundle carries nothing is then refused, and no cloud starts from step 0.
  return run.setMilestones({.commonStep = step});
}

} // namespace neb
