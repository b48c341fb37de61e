#include "runtime/checkpoint/RunFolder.h"

#include "runtime/checkpoint/JsonFile.h"
#include "runtime/format/Versions.h"
#include "runtime/log/Log.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <fstream>

namespace neb {
namespace {

namespace fs = std::filesystem;

constexpr const char *kRunFile = "run.json";
constexpr const char *kSummaryFile = "summary.json";
constexpr const char *kMirrorsFolder = "mirrors";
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

// `getrusage` would count the memory of the process that started this one.
std::optional<int64_t> peakMemoryBytes() {
  std::ifstream status("/proc/self/status");
  int64_t kibibytes = 0;
  for (std::string word; status >> word;)
    if (word == "VmHWM:" && status >> kibibytes)
      return kibibytes * 1024;
  return std::nullopt;
}

RunFolder::RunFolder(const fs::path &path, const proto::Bundle &bundle)
    : folder(path), bundle(bundle), metrics(path / kMetricsFile), evaluations(path / kEvalFile),
      events(path), shelf(path, bundle) {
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
                                                   const proto::Bundle &bundle) {
  NEB_TRY(createFolder(path));
  auto run = std::make_unique<RunFolder>(path, bundle);
  run->lock = Descriptor(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // A file system without locks fails in other ways, and is no reason to refuse.
  if (flock(run->lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    return badInput("{}: another neb-run is using this folder; give each cloud its own --out",
                    path.string());
  NEB_TRY(run->claim());
  return run;
}

bool RunFolder::holdsWork() const {
  return std::ranges::any_of(std::array{kMetricsFile, kEvalFile, kSummaryFile, kCheckpointsFolder,
                                        kMirrorsFolder, kPredictionsFolder, kShelfFolder},
                             [&](const char *name) {
                               std::error_code missing;
                               return !fs::is_empty(folder / name, missing) && !missing;
                             });
}

Status RunFolder::claim() {
  Json run = readJson(folder / kRunFile);
  std::optional version = member<int64_t>(run, "version");
  std::optional cloud = member<std::string>(run, "cloud");
  bool samePlan = member<std::string>(run, "plan_hash") == bundle.plan_hash();
  if (version == kRunFolderVersion && samePlan && cloud == cloudName()) {
    runId = member<uint64_t>(run, "run").value_or(0);
    for (const char *key : kRememberedSettings)
      if (std::optional text = member<std::string>(run["settings"], key))
        settings[key] = *text;
    reached = {member<int64_t>(run, "common_step").value_or(0),
               member<int64_t>(run, "finished_step").value_or(0),
               member<bool>(run, "all_finished").value_or(false)};
    if (member<int64_t>(readJson(folder / kSummaryFile), "steps") != reached.finishedStep)
      reached = {reached.commonStep};
    if (reached.finishedStep > 0 &&
        std::ranges::count(checkpoints().list(), reached.finishedStep, &Progress::step) == 0) {
      logWarning("{}: the run had finished, but its checkpoint of step {} is gone; to train those "
                 "steps again, delete {} from the other clouds' run folders and start them too",
                 folder.string(), reached.finishedStep, kSummaryFile);
      reached = {reached.commonStep};
    }
    return {};
  }
  if (!holdsWork())
    return writeRunFile({});

  std::string whose = "a run of another job (its model, data or plan differs)";
  if (!version)
    whose = fmt::format("results without a valid {}", kRunFile);
  else if (version != kRunFolderVersion)
    whose = fmt::format("a run in format {}, and this release has {}", *version, kRunFolderVersion);
  else if (samePlan)
    whose = fmt::format("the run of cloud \"{}\"", cloud.value_or(""));
  return badInput("{}: holds {}; choose another --out, or delete the folder", folder.string(),
                  whose);
}

Status RunFolder::writeRunFile(const Milestones &milestones) const {
  return writeJson(folder / kRunFile, {{"version", kRunFolderVersion},
                                       {"plan_hash", bundle.plan_hash()},
                                       {"cloud", cloudName()},
                                       {"run", id()},
                                       {"settings", settings},
                                       {"common_step", milestones.commonStep},
                                       {"finished_step", milestones.finishedStep},
                                       {"all_finished", milestones.allFinished}});
}

Status RunFolder::setMilestones(const Milestones &milestones) {
  if (milestones != reached)
    NEB_TRY(writeRunFile(milestones));
  reached = milestones;
  int64_t shelvedStep = shelf.newestStep();
  return shelvedStep > 0 && shelvedStep <= reached.commonStep ? shelf.clear() : Status();
}

Status RunFolder::join(uint64_t id, Progress start) {
  runId = id;
  bool goesForward = std::ranges::count(shelved(), start) > 0;
  bool goesBack = reached.commonStep > std::max(start.step, shelf.newestStep());
  if (!goesForward && !goesBack)
    return {};
  NEB_TRY(syncRecords());
  return goesForward ? shelf.giveBack() : shelf.takeAfter(start.step);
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

fs::path RunFolder::predictionsPath(int64_t step) const {
  return folder / kPredictionsFolder / fmt::format("step-{}.safetensors", step);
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
  evaluations.append(line.dump());
  plot(events, "eval", line);
}

Status RunFolder::syncRecords() {
  NEB_TRY(metrics.sync());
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
  reached = {.commonStep = step};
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

Status RunFolder::writeSummary(int64_t steps, std::span<const RankMemory> ranks) {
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
                      {"optimizer_state_bytes", rank.optimizerStateBytes}});
  std::optional peak = std::ranges::max(ranks, {}, &RankMemory::peakBytes).peakBytes;

  Json predicted;
  if (bundle.has_predicted_seconds_per_step())
    predicted = bundle.predicted_seconds_per_step();
  Json evaluation = Json::parse(lastEvaluation, nullptr, false);
  return writeJson(
      folder / kSummaryFile,
      {{"version", kRunFolderVersion},
       {"steps", steps},
       {"seconds_per_step", orNull(median(seconds))},
       {"predicted_seconds_per_step", predicted},
       {"wire_bytes_per_step", wireBytes / double(std::max<size_t>(seconds.size(), 1))},
       {"peak_memory_bytes", Json::object({{cloudName(), orNull(peak)}})},
       {"ranks", Json::object({{cloudName(), byRank}})},
       {"eval", evaluation.is_object() ? evaluation : Json()}});
}

} // namespace neb
