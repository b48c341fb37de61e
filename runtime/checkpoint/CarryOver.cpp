#include "runtime/checkpoint/CarryOver.h"

#include "runtime/checkpoint/JsonFile.h"
#include "runtime/format/BundleFile.h"

#include <algorithm>
#include <deque>
#include <set>

namespace neb {
namespace {

namespace fs = std::filesystem;

constexpr const char *kStartFolder = "start";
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
    if (Json state = readJson(entry.path() / "state.json"); state.contains("clouds"))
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
        missing.insert(cloud.is_string() ? cloud.get<std::string>() : cloud.dump());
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

} // namespace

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
    NEB_TRY(source.store->verify(run.step()));
    NEB_ASSIGN(std::vector<SafetensorsFile> files, source.store->openTensors(run.step()));
    std::ranges::move(files, std::back_inserter(run.files));
  }
  return run;
}

const TensorView *EarlierRun::find(std::string_view name) const {
  for (const SafetensorsFile &file : files)
    if (const TensorView *tensor = file.find(name))
      return tensor;
  return nullptr;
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
  CheckpointStore start(bundleFolder / kStartFolder, bundle, bundle.cloud());
  NEB_TRY(start.removeAfter(0));
  NEB_TRY(start.draft(progress, std::bind_front(&EarlierRun::write, this, std::cref(bundle))));
  return start.commit();
}

Status seedRun(const fs::path &bundleFolder, const proto::Bundle &bundle, RunFolder &run) {
  CheckpointStore start(bundleFolder / kStartFolder, bundle, bundle.cloud());
  std::vector<Progress> carried = start.list();
  if (carried.empty() || run.milestones().commonStep > 0)
    return {};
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
