#include "runtime/checkpoint/CarryOver.h"

#include "runtime/checkpoint/JsonFile.h"
#include "runtime/format/BundleFile.h"
#include "support/Sha256.h"

#include <algorithm>

namespace neb {
namespace {

namespace fs = std::filesystem;

constexpr const char *kStartFolder = "start";
constexpr const char *kLineageFile = "lineage.json";
constexpr const char *kStateFile = "state.json";
constexpr const char *kWeightsFile = "weights.safetensors";
constexpr size_t kPieceBytes = size_t{4} << 20;

Status checkModel(const fs::path &checkpoint, const ModelIdentity &model) {
  Json state = readJson(checkpoint / kStateFile);
  for (const auto &[key, now] : model) {
    std::string then = member<std::string>(state["model"], key.c_str()).value_or(now);
    // The origin describes a run, and two that differ in it may still fit together.
    if (then == now || key.starts_with("origin."))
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
    for (const char *name : {kWeightsFile, kBestWeightsFile}) {
      if (name == kBestWeightsFile && !state["sha256"].contains(name))
        continue;
      NEB_ASSIGN(std::string digest, sha256OfFile(checkpoint / name));
      if (member<std::string>(state["sha256"], name) != digest)
        return badInput(
            "{}: has changed since it was saved; copy it again, or choose another --step",
            (checkpoint / name).string());
    }
    if (member<std::string>(state, "history") !=
        member<std::string>(readJson(checkpoints[0] / kStateFile), "history"))
      return badInput("{} and {} are of two runs with different settings", checkpoint.string(),
                      checkpoints[0].string());
    NEB_TRY(checkModel(checkpoint, model));
  }
  return {};
}

Result<EarlierRun> EarlierRun::open(std::span<const fs::path> runFolders,
                                    const CheckpointQuery &query) {
  SavedRun saved(runFolders);
  EarlierRun run;
  NEB_ASSIGN(run.common, saved.choose(query));
  run.lineage = {saved.id(), std::max(saved.furthestStep(), run.step())};
  for (const SavedCheckpoint &checkpoint : run.common.checkpoints) {
    NEB_ASSIGN(std::vector<SafetensorsFile> files, openCheckpoint(checkpoint.path));
    for (const auto &[name, tensor] : files.front().tensors())
      run.weightNames.push_back(name);
    for (SafetensorsFile &file : files)
      run.files.emplace_back(checkpoint.cloud, std::move(file));
  }
  run.standing = run.common.standing();
  if (run.standing.bestStep > 0 && run.standing.bestStep < run.step())
    for (const SavedCheckpoint &checkpoint : run.common.checkpoints) {
      NEB_ASSIGN(SafetensorsFile file, SafetensorsFile::open(checkpoint.path / kBestWeightsFile));
      run.bestFiles.emplace_back(checkpoint.cloud, std::move(file));
    }
  return run;
}

std::vector<fs::path> EarlierRun::checkpoints() const {
  std::vector<fs::path> paths;
  std::ranges::transform(common.checkpoints, std::back_inserter(paths), &SavedCheckpoint::path);
  return paths;
}

/// Data-parallel sites all have a tensor of each name, and theirs differ between syncs. Each keeps
/// its own, unless they are to exchange only gradients. What one has yet to send is for no other.
const TensorView *EarlierRun::find(const Files &files, const proto::Bundle &target,
                                   const proto::Variable &variable) {
  bool keepsOwn = variable.is_dispensable() || dataSetCount(target) == 1 ||
                  std::ranges::any_of(target.graphs(),
                                      [](const proto::Graph &graph) { return graph.period() > 1; });
  const TensorView *found = nullptr;
  for (const auto &[cloud, file] : files) {
    bool isOwn = cloud == target.clouds(int(target.cloud())).name();
    if (const TensorView *tensor = file.find(variable.name());
        tensor && ((isOwn && keepsOwn) || (!found && !variable.is_dispensable())))
      found = tensor;
  }
  return found;
}

Status EarlierRun::checkNoneDropped(const std::function<bool(const std::string &)> &jobHas) const {
  auto dropped = std::ranges::find_if_not(weightNames, jobHas);
  if (dropped == weightNames.end())
    return {};
  return badInput("the earlier run trained \"{}\", which this job lacks, so its training would be "
                  "lost; export that run, and make the result this job's model",
                  *dropped);
}

Status EarlierRun::checkFits(const proto::Bundle &target, const proto::Variable &variable) const {
  const TensorView *tensor = find(files, target, variable);
  if (variable.kind() == proto::Variable::BUFFER && tensor)
    return badInput("the earlier run trained \"{}\", which this job freezes, so its training would "
                    "be lost; export that run, and make the result this job's model",
                    variable.name());
  bool isSaved = variable.kind() == proto::Variable::WEIGHT ||
                 variable.kind() == proto::Variable::OPTIMIZER_STATE;
  if (isSaved && !variable.is_dispensable() && (!tensor || tensor->spec != toSpec(variable.type())))
    return badInput("the earlier run has no {} \"{}\"; a run carries on only with the same model, "
                    "trained weights and optimizer",
                    describe(toSpec(variable.type())), variable.name());
  return {};
}

Result<SafetensorsWriter> EarlierRun::write(const Files &files, const proto::Bundle &bundle,
                                            Variables::Kind kind, const fs::path &path) {
  std::vector<NamedSpec> tensors;
  for (const proto::Variable &variable : bundle.variables())
    if (variable.kind() == kind)
      tensors.push_back({variable.name(), toSpec(variable.type())});
  NEB_ASSIGN(SafetensorsWriter writer, SafetensorsWriter::create(path, tensors));
  for (const proto::Variable &variable : bundle.variables()) {
    if (variable.kind() != kind)
      continue;
    const TensorView *found = find(files, bundle, variable);
    TensorSpec spec = toSpec(variable.type());
    NEB_TRY(found && found->spec == spec ? writer.append(found->bytes)
                                         : writer.append(std::vector<std::byte>(spec.bytes())));
    for (const auto &[cloud, file] : files)
      file.evict();
  }
  return writer;
}

Status EarlierRun::carryInto(const fs::path &bundleFolder) const {
  NEB_ASSIGN(proto::Bundle bundle, readBundle(bundleFolder));
  for (const proto::Variable &variable : bundle.variables())
    NEB_TRY(checkFits(bundle, variable));
  NEB_TRY(checkModel(common.checkpoints[0].path, {bundle.model().begin(), bundle.model().end()}));
  CheckpointStore start(bundleFolder / kStartFolder, bundle, bundle.cloud());
  NEB_TRY(start.removeAfter(0));
  auto from = [&](const Files &source) -> TensorSource {
    return std::bind_front(&EarlierRun::write, std::cref(source), std::cref(bundle));
  };
  NEB_TRY(start.draft(common.progress, from(files), standing,
                      bestFiles.empty() ? TensorSource() : from(bestFiles)));
  NEB_TRY(start.commit());
  return writeJson(bundleFolder / kStartFolder / kLineageFile,
                   {{"run", lineage.run}, {"furthest_step", lineage.furthestStep}});
}

Result<std::unique_ptr<RunFolder>> openRun(const fs::path &runFolder, const fs::path &bundleFolder,
                                           const proto::Bundle &bundle) {
  Json noted = readJson(bundleFolder / kStartFolder / kLineageFile);
  Lineage lineage{member<uint64_t>(noted, "run").value_or(0),
                  member<int64_t>(noted, "furthest_step").value_or(0)};
  NEB_ASSIGN(std::unique_ptr<RunFolder> run, RunFolder::open(runFolder, bundle, lineage));
  NEB_TRY(seedRun(bundleFolder, bundle, *run));
  return run;
}

Status seedRun(const fs::path &bundleFolder, const proto::Bundle &bundle, RunFolder &run) {
  CheckpointStore start(bundleFolder / kStartFolder, bundle, bundle.cloud());
  std::vector<Progress> carried = start.list();
  std::error_code ignored;
  bool hasStart = fs::exists(bundleFolder / kStartFolder, ignored);
  if (run.awaitsStart() && !hasStart)
    return badInput("{}: the run was moving to this plan, but the bundle no longer holds its "
                    "state; compile again with --from and the run's folders",
                    run.path().string());
  if (!run.awaitsStart() && (!hasStart || run.milestones().commonStep > 0))
    return {};
  if (carried.empty())
    return badInput("{}: holds no checkpoint of this bundle; copy or compile the bundle again",
                    (bundleFolder / kStartFolder).string());
  int64_t step = carried.back().step;
  NEB_TRY(start.verify(step));
  NEB_ASSIGN(std::vector<MappedFile> files, start.open(step));
  if (run.awaitsStart())
    NEB_TRY(run.setEarlierPlanAside(step));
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
  return run.startFrom(step);
}

} // namespace neb
