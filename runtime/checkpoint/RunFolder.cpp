#include "runtime/checkpoint/RunFolder.h"

#include "runtime/checkpoint/JsonFile.h"
#include "runtime/checkpoint/RunLock.h"
#include "runtime/checkpoint/SavedRun.h"
#include "runtime/format/Versions.h"
#include "runtime/log/Log.h"
#include "support/Sha256.h"
#include "support/TensorNames.h"

#include <algorithm>
#include <fstream>

namespace neb {
namespace {

namespace fs = std::filesystem;

constexpr const char *kSummaryFile = "summary.json";
constexpr const char *kWaitFile = "waiting.json";
constexpr const char *kPromiseFile = "joining.json";
constexpr std::array kRememberedSettings{"steps", "learning_rate", "lr_schedule", "warmup_steps",
                                         "clip_norm"};

template <typename T>
Json orNull(std::optional<T> value) {
  return value ? Json(*value) : Json();
}

std::optional<double> median(std::vector<double> values) {
  if (values.empty())
    return std::nullopt;
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

/// Shows each number of a line of metrics.jsonl or eval.jsonl in TensorBoard.
void plot(EventFile &events, std::string_view group, const Json &line, Seconds age = {}) {
  std::map<std::string, double> scalars;
  for (const auto &[name, value] : line.items())
    if (name != "step" && value.is_number())
      scalars[fmt::format("{}/{}", group, name)] = value.get<double>();
  events.append(member<int64_t>(line, "step").value_or(0), scalars, age);
}

} // namespace

std::optional<double> StepRecord::totalLoss() const {
  std::optional<double> sum;
  for (const auto &[name, value] : others)
    if (name.starts_with(kLossOutput))
      sum = sum.value_or(0) + value;
  return loss ? loss : sum;
}

// `getrusage` would count the memory of the process that started this one.
std::optional<int64_t> peakMemoryOf(const Device &device) {
  if (std::optional<uint64_t> own = device.peakMemoryBytes())
    return *own;
  std::ifstream status("/proc/self/status");
  int64_t kibibytes = 0;
  for (std::string word; status >> word;)
    if (word == "VmHWM:" && status >> kibibytes)
      return kibibytes * 1024;
  return std::nullopt;
}

RunFolder::RunFolder(const fs::path &path, const proto::Bundle &bundle)
    : folder(path), bundle(bundle), metrics(path / kMetricsFile), evaluations(path / kEvalFile),
      codecLog(path / kCodecsFile, bundle), events(path), stash(path, bundle) {
  storeByCloud.try_emplace(bundle.cloud(), path / kCheckpointsFolder, bundle, bundle.cloud());
  // A mirror is laid out as a run folder, so that what reads the one can read the other.
  for (uint32_t index = 0; const proto::Cloud &cloud : bundle.clouds()) {
    if (cloud.has_mirror() && cloud.mirror() == bundle.cloud())
      storeByCloud.try_emplace(index, path / kMirrorsFolder / cloud.name() / kCheckpointsFolder,
                               bundle, index);
    ++index;
  }
}

Result<std::unique_ptr<RunFolder>> RunFolder::open(const fs::path &path,
                                                   const proto::Bundle &bundle, Lineage lineage) {
  NEB_TRY(createFolder(path));
  auto run = std::make_unique<RunFolder>(path, bundle);
  NEB_ASSIGN(run->lock, lockRunFolder(path));
  NEB_TRY(run->claim(lineage));
  return run;
}

bool RunFolder::holdsWork() const {
  return std::ranges::any_of(std::array{kMetricsFile, kEvalFile, kSummaryFile, kCheckpointsFolder,
                                        kMirrorsFolder, kPredictionsFolder, kStashFolder,
                                        kEarlierPlansFolder},
                             [&](const char *name) {
                               std::error_code missing;
                               return !fs::is_empty(folder / name, missing) && !missing;
                             });
}

Status RunFolder::claim(Lineage lineage) {
  auto refuse = [&](std::string_view what) {
    return badInput("{}: holds {}; choose another --out", folder.string(), what);
  };
  std::optional<RunFile> run = RunFile::read(folder);
  if (!run) {
    if (holdsWork())
      return refuse(fmt::format("results without a valid {}", kRunFile));
    std::error_code ignored;
    for (const char *name :
         {kRunFile, kCodecsFile, kSitesFile, kPromiseFile, kTimelineFile, kTraceFile, kWaitFile})
      if (fs::exists(folder / name, ignored))
        return refuse(fmt::format("a {} that neb-run did not write, and would replace", name));
    return writeRunFile({});
  }
  if (run->version != kRunFolderVersion)
    return refuse(fmt::format("a run in format {}, and this release has {}", run->version,
                              kRunFolderVersion));

  bool isSamePlan = run->planHash == bundle.plan_hash(), isSameCloud = run->cloud == cloudName();
  bool isEarlierPlan = !isSamePlan && lineage.furthestStep > 0 && run->id == lineage.run;
  if (isSamePlan && isSameCloud) {
    resume(*run);
    return {};
  }
  if (isEarlierPlan && isSameCloud)
    return leavePlan(*run, lineage);
  if ((isSamePlan || isEarlierPlan) && holdsWork())
    return refuse(fmt::format("the run of cloud \"{}\"", run->cloud));
  if (run->milestones.commonStep > 0 || !listAllCheckpoints(folder).empty())
    return badInput("{}: holds a run of another job (its model, data or plan differs); to carry "
                    "that run on, compile again with --from and its run folders; to start afresh, "
                    "choose another --out",
                    folder.string());
  // A run that never saved a step would itself start from nothing.
  NEB_TRY(rewind(0, /*repeatEvaluation=*/true));
  NEB_TRY(codecLog.clear());
  NEB_TRY(removeAll(folder / kSitesFile));
  NEB_TRY(removeAll(folder / kPromiseFile));
  noteWait({});
  return writeRunFile({});
}

void RunFolder::resume(const RunFile &run) {
  runId = run.id;
  settings = run.settings;
  reached = run.milestones;
  leavingPlan = run.leavingPlan;
  int64_t last = reached.finishedStep;
  if (last == 0)
    return;
  if (std::ranges::count(checkpoints().list(), last, &Progress::step) == 0 ||
      !checkpoints().verify(last))
    logWarning("{}: the run had finished, but its checkpoint of step {} is gone or damaged; start "
               "all clouds to make it again",
               folder.string(), last);
  else if (member<int64_t>(readJson(folder / kSummaryFile), "steps") == last)
    return;
  reached.finishedStep = 0;
  reached.allFinished = false;
}

/// run.json changes first, so a folder that names only one plan always has that plan's state.
Status RunFolder::leavePlan(const RunFile &run, Lineage lineage) {
  if (run.milestones.commonStep > lineage.furthestStep)
    return badInput("{}: the run has gone on to step {} since this bundle was compiled from it; "
                    "compile again with --from",
                    folder.string(), run.milestones.commonStep);
  runId = run.id;
  settings = run.settings;
  leavingPlan = run.planHash;
  reached = run.milestones;
  reached.finishedStep = 0;
  reached.allFinished = false;
  return writeRunFile(reached);
}

Status RunFolder::setEarlierPlanAside(int64_t step) {
  NEB_TRY(removeAll(folder / kSummaryFile));
  for (const SavedCheckpoint &held : listCheckpoints(folder / kCheckpointsFolder))
    if (held.progress.step > step)
      NEB_TRY(checkpoints().setAside(held.progress.step, "abandoned"));
  for (const SavedCheckpoint &held : listAllCheckpoints(folder)) {
    // A digest, as the names come from a file and must not lead out of the folder.
    fs::path place = folder / kEarlierPlansFolder /
                     sha256(held.planHash + held.cloud).substr(0, 12) / kCheckpointsFolder;
    if (held.progress.step > step || held.path.parent_path() == place)
      continue;
    NEB_TRY(createFolder(place));
    NEB_TRY(removeAll(place / held.path.filename()));
    NEB_TRY(renameDurably(held.path, place / held.path.filename()));
  }
  NEB_TRY(removeAll(folder / kMirrorsFolder));
  return stash.clear();
}

Status RunFolder::startFrom(int64_t step) {
  leavingPlan.clear();
  reached = {.commonStep = step, .healthyStep = step};
  return writeRunFile(reached);
}

Status RunFolder::writeRunFile(const Milestones &milestones) const {
  return RunFile{kRunFolderVersion, bundle.plan_hash(), cloudName(), id(),
                 settings,          milestones,         leavingPlan}
      .write(folder);
}

Status RunFolder::setMilestones(const Milestones &milestones) {
  if (milestones != reached)
    NEB_TRY(writeRunFile(milestones));
  reached = milestones;
  return removePassed();
}

Status RunFolder::removePassed() {
  if (int64_t stashedStep = stash.newestStep();
      stashedStep > 0 && stashedStep <= reached.commonStep)
    NEB_TRY(stash.clear());
  // Only a later step shows that all clouds have taken up this plan.
  std::error_code missing;
  for (const auto &plan : fs::directory_iterator(folder / kEarlierPlansFolder, missing))
    for (const SavedCheckpoint &held : listCheckpoints(plan.path() / kCheckpointsFolder))
      if (held.progress.step >= reached.commonStep + (reached.allFinished ? 1 : 0))
        return {};
  return removeAll(folder / kEarlierPlansFolder);
}

Status RunFolder::noteDivergence() {
  NEB_TRY(removeAll(folder / kSummaryFile));
  return setMilestones(
      {.commonStep = reached.commonStep, .healthyStep = reached.healthyStep, .hasDiverged = true});
}

Status RunFolder::setDivergedAside(int64_t healthyStep) {
  // Other clouds may still name a later step as common, so the note stays until the next save.
  Milestones back{.commonStep = std::min(reached.commonStep, healthyStep),
                  .healthyStep = healthyStep,
                  .hasDiverged = true};
  NEB_TRY(setMilestones(back));
  for (Progress held : checkpoints().list())
    if (held.step > healthyStep)
      NEB_TRY(checkpoints().setAside(held.step, "diverged"));
  return stash.newestStep() > healthyStep ? stash.clear() : Status();
}

Status RunFolder::join(uint64_t id, Progress start, int64_t healthyStep) {
  runId = id;
  reached.healthyStep = healthyStep;
  bool goesForward = std::ranges::count(stashed(), start) > 0;
  bool goesBack = reached.commonStep > std::max(start.step, stash.newestStep());
  if (!goesForward && !goesBack)
    return {};
  NEB_TRY(syncRecords());
  return goesForward ? stash.giveBack() : stash.takeAfter(start.step);
}

std::vector<std::string> RunFolder::adopt(const RunSettings &now) {
  std::map<std::string, std::string> texts = settingsAsText(now);
  std::vector<std::string> changes;
  for (const char *key : kRememberedSettings)
    if (std::string before = std::exchange(settings[key], texts[key]);
        !before.empty() && before != texts[key])
      changes.push_back(fmt::format("train.{} was {}, and is now {}", key, before, texts[key]));
  return changes;
}

SiteLog RunFolder::sites() const { return {bundle, readFile(folder / kSitesFile).value_or("")}; }

Status RunFolder::setSites(const SiteLog &log) {
  if (log.text() != sites().text())
    NEB_TRY(writeFile(folder / kSitesFile, log.text()));
  return removeAll(folder / kPromiseFile);
}

SitePromise RunFolder::promise() const {
  Json json = readJson(folder / kPromiseFile);
  return {member<int64_t>(json, "term").value_or(0), member<bool>(json, "copies").value_or(false),
          member<bool>(json, "is_new").value_or(false)};
}

Status RunFolder::setPromise(SitePromise promise) {
  return writeJson(folder / kPromiseFile,
                   {{"term", promise.term}, {"copies", promise.copies}, {"is_new", promise.isNew}});
}

fs::path RunFolder::predictionsPath(int64_t step) const {
  return folder / kPredictionsFolder / fmt::format("step-{}.safetensors", step);
}

Seconds RunFolder::waited() const {
  return Seconds(member<double>(readJson(folder / kWaitFile), "seconds").value_or(0));
}

void RunFolder::noteWait(Seconds total) const {
  // Without the note, a later start only waits longer.
  std::ignore = total > Seconds() ? writeJson(folder / kWaitFile, {{"seconds", total.count()}})
                                  : removeAll(folder / kWaitFile);
}

void RunFolder::forEachLoss(const std::function<bool(double)> &visit) const {
  metrics.forEach([&](const std::string &text) {
    Json line = Json::parse(text, nullptr, false);
    StepRecord step{.loss = member<double>(line, "loss")};
    for (const auto &[name, value] : line.items())
      if (value.is_number())
        step.others[name] = value.get<double>();
    std::optional<double> loss = step.totalLoss();
    return loss && visit(*loss);
  });
}

void RunFolder::record(const StepRecord &step) {
  Json line = {{"step", step.step},
               {"loss", orNull(step.loss)},
               {"learning_rate", step.learningRate},
               {"gradient_norm", orNull(step.gradientNorm)},
               {"seconds", step.seconds},
               {"wire_bytes", step.sentBytes + step.receivedBytes},
               {"sent_bytes", step.sentBytes}};
  for (const auto &[name, value] : step.others)
    line.emplace(name, value);
  metrics.append(line.dump());
  plot(events, "train", line);
}

void RunFolder::record(const EvalRecord &evaluation) {
  Json line = {{"step", evaluation.step}, {"loss", orNull(evaluation.loss)}};
  if (evaluation.accuracy)
    line["accuracy"] = *evaluation.accuracy;
  for (const auto &[name, value] : evaluation.others)
    line.emplace(name, value);
  evaluations.append(line.dump());
  plot(events, "eval", line);
}

Status RunFolder::syncRecords() {
  NEB_TRY(metrics.sync());
  NEB_TRY(codecLog.sync());
  return evaluations.sync();
}

Status RunFolder::rewind(int64_t step, bool repeatEvaluation) {
  int64_t lastEvaluation = repeatEvaluation ? step - 1 : step;
  std::error_code ignored;
  evaluations.forEach([&](const std::string &line) {
    std::optional evaluated = member<int64_t>(Json::parse(line, nullptr, false), "step");
    if (evaluated > lastEvaluation)
      fs::remove(predictionsPath(*evaluated), ignored);
    return true;
  });
  // The summary goes first: while it stands, the run counts as finished.
  fs::remove(folder / kSummaryFile, ignored);
  reached = {.commonStep = step,
             .healthyStep = std::min(reached.healthyStep, step),
             .hasDiverged = reached.hasDiverged};
  std::ignore = writeRunFile(reached); // Training can go on while the disk is full.
  NEB_TRY(checkpoints().removeAfter(step));
  NEB_TRY(metrics.cutAfter(step));
  NEB_TRY(evaluations.cutAfter(lastEvaluation));
  rewriteEvents();
  return {};
}

/// The logs hold no clock times, so the earlier steps are dated back from now by their durations.
void RunFolder::rewriteEvents() {
  events.restart();
  std::multimap<int64_t, Json> evaluated;
  evaluations.forEach([&](const std::string &text) {
    Json line = Json::parse(text, nullptr, false);
    evaluated.emplace(member<int64_t>(line, "step").value_or(0), line);
    return true;
  });
  Seconds age{};
  metrics.forEach([&](const std::string &text) {
    age += Seconds(member<double>(Json::parse(text, nullptr, false), "seconds").value_or(0));
    return true;
  });
  metrics.forEach([&](const std::string &text) {
    Json line = Json::parse(text, nullptr, false);
    age -= Seconds(member<double>(line, "seconds").value_or(0));
    plot(events, "train", line, age);
    while (!evaluated.empty() && evaluated.begin()->first <= member<int64_t>(line, "step"))
      plot(events, "eval", evaluated.extract(evaluated.begin()).mapped(), age);
    return true;
  });
  for (const auto &[step, line] : evaluated)
    plot(events, "eval", line);
}

Status RunFolder::writeSummary(int64_t steps, std::span<const RankMemory> ranks,
                               const Standing &standing) {
  NEB_TRY(syncRecords());
  std::vector<double> seconds;
  double wireBytes = 0;
  metrics.forEach([&](const std::string &text) {
    Json line = Json::parse(text, nullptr, false);
    seconds.push_back(member<double>(line, "seconds").value_or(0));
    wireBytes += member<double>(line, "wire_bytes").value_or(0);
    return true;
  });
  std::string lastEvaluation = "null";
  evaluations.forEach([&](const std::string &line) {
    lastEvaluation = line;
    return true;
  });

  Json byRank;
  for (const RankMemory &rank : ranks)
    byRank.push_back({{"peak_memory_bytes", orNull(rank.peakBytes)},
                      {"peak_tensor_bytes", rank.peakTensorBytes},
                      {"optimizer_state_bytes", rank.optimizerStateBytes}});
  std::optional peak = std::ranges::max(ranks, {}, &RankMemory::peakBytes).peakBytes;
  size_t tensorPeak = std::ranges::max(ranks, {}, &RankMemory::peakTensorBytes).peakTensorBytes;

  Json predicted;
  if (bundle.has_predicted_seconds_per_step())
    predicted = bundle.predicted_seconds_per_step();
  Json evaluation = Json::parse(lastEvaluation, nullptr, false);
  Json summary = {{"version", kRunFolderVersion},
                  {"steps", steps},
                  {"seconds_per_step", orNull(median(seconds))},
                  {"predicted_seconds_per_step", predicted},
                  {"wire_bytes_per_step", wireBytes / double(std::max<size_t>(seconds.size(), 1))},
                  {"peak_memory_bytes", Json::object({{cloudName(), orNull(peak)}})},
                  {"peak_tensor_bytes", Json::object({{cloudName(), tensorPeak}})},
                  {"ranks", Json::object({{cloudName(), byRank}})},
                  {"eval", evaluation.is_object() ? evaluation : Json()}};
  if (standing.bestStep > 0)
    summary["best"] = {{"step", standing.bestStep}, {standing.score, standing.bestValue}};
  return writeJson(folder / kSummaryFile, summary);
}

} // namespace neb
