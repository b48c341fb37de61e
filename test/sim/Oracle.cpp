#include "test/sim/Oracle.h"

#include "runtime/checkpoint/CheckpointStore.h"
#include "runtime/checkpoint/CodecLog.h"
#include "runtime/checkpoint/RunFile.h"
#include "runtime/data/Dataset.h"
#include "runtime/data/RowOrder.h"
#include "support/Codec.h"
#include "test/sim/HashDevice.h"
#include "test/sim/ToyGraphs.h"

#include <gtest/gtest.h>

#include <cstring>
#include <deque>
#include <fstream>
#include <numeric>
#include <ranges>
#include <set>

namespace neb::sim {
namespace {

using proto::Graph;
using Outputs = std::map<std::string, std::string>;
using Supply = std::function<void(const std::string &, const TensorSpec &, std::span<std::byte>)>;

template <typename T>
std::vector<T> elementsOf(std::string_view bytes) {
  std::vector<T> elements(bytes.size() / sizeof(T));
  std::memcpy(elements.data(), bytes.data(), bytes.size());
  return elements;
}

class Machine {
public:
  explicit Machine(const ToyJob &job) : job(job) {
    for (const proto::Bundle &bundle : job.bundles) {
      Variables &own =
          variables.emplace_back(bundle, std::vector<Device *>{&devices.emplace_back(bundle)});
      must(own.reset());
      for (auto kind : {proto::Variable::WEIGHT, proto::Variable::BUFFER})
        must(own.load(kind, job.bundleFolder(bundle.cloud()) / kBundleWeightsFile));
    }
  }

  Outputs run(int index, const Supply &supply) {
    graph = index;
    values.clear();
    for (CloudId cloud = 0; cloud < job.bundles.size(); ++cloud)
      for (const proto::Input &input : part(cloud).inputs()) {
        std::span target = create(cloud, input.value());
        if (std::optional link = findAdaptiveLink(job.bundles[0], input.name())) {
          float step = quantizerStep(int(codecBits[*link]));
          std::memcpy(target.data(), &step, sizeof step);
        } else {
          supply(input.name(), specOf(cloud, input.value()), target);
        }
      }
    Outputs outputs;
    for (CloudId cloud = 0; cloud < job.bundles.size(); ++cloud) {
      if (leftSites.contains(cloud))
        continue;
      for (const proto::Stage &stage : part(cloud).stages())
        demand(cloud, stage.results(0));
      for (const proto::Output &output : part(cloud).outputs())
        outputs[output.name()] =
            asText({demand(cloud, output.value()), specOf(cloud, output.value()).bytes()});
    }
    return outputs;
  }

  std::string weightOf(CloudId cloud) const {
    return std::string(asText({variables[cloud].range(kWeight, 0).start, kVariableSpec.bytes()}));
  }

  void regroup(const SiteChange &change) {
    leftSites = change.away;
    for (auto [site, donor] : change.donors) {
      const auto &theirs = job.bundles[donor].variables();
      for (int index = 0; const proto::Variable &variable : job.bundles[site].variables()) {
        DeviceRange own = variables[site].range(index++, 0);
        auto source = std::ranges::find(theirs, variable.name(), &proto::Variable::name);
        if (variable.is_dispensable())
          std::memset(own.start, 0, own.bytes);
        else if (variable.kind() == proto::Variable::WEIGHT ||
                 variable.kind() == proto::Variable::OPTIMIZER_STATE)
          std::memcpy(own.start, variables[donor].range(source - theirs.begin(), 0).start,
                      own.bytes);
      }
    }
  }

  CodecBits codecBits;
  std::set<CloudId> leftSites;

private:
  const Graph &part(CloudId cloud) const { return job.bundles[cloud].graphs(graph); }
  TensorSpec specOf(CloudId cloud, uint32_t value) const {
    return toSpec(part(cloud).values(int(value)));
  }

  std::span<std::byte> create(CloudId cloud, uint32_t value) {
    size_t bytes = specOf(cloud, value).bytes();
    return {(values[{cloud, value}] = must(devices[cloud].allocate(bytes)))->address(), bytes};
  }

  DeviceAddress demand(CloudId cloud, uint32_t value) {
    if (values.contains({cloud, value}))
      return values[{cloud, value}]->address();
    for (const proto::Transfer &receive : part(cloud).receives())
      if (receive.value() == value)
        for (const proto::Transfer &send : part(receive.peer()).sends())
          if (send.id() == receive.id())
            return leftSites.contains(receive.peer()) ? create(cloud, value).data()
                                                      : demand(receive.peer(), send.value());
    for (const proto::Stage &stage : part(cloud).stages())
      if (std::ranges::count(stage.results(), value) > 0)
        runStage(cloud, stage);
    return values.at({cloud, value})->address();
  }

  void runStage(CloudId cloud, const proto::Stage &stage) {
    std::vector<DeviceAddress> arguments, results, used;
    for (uint32_t operand : stage.operands())
      arguments.push_back(demand(cloud, operand));
    for (uint32_t result : stage.results())
      results.push_back(create(cloud, result).data());
    for (uint32_t variable : stage.variables())
      used.push_back(variables[cloud].range(variable, 0).start);
    must(devices[cloud].run(stage.entry(), {arguments, results, used}));
  }

  const ToyJob &job;
  std::deque<HashDevice> devices;
  std::deque<Variables> variables;
  int graph = 0;
  std::map<std::pair<CloudId, uint32_t>, std::unique_ptr<Allocation>> values;
};

/// One split of all data sets, wherever they lie.
class Feeder {
public:
  Feeder(const ToyJob &job, Graph::Kind kind) : common(job.bundles[0]) {
    for (size_t index = 0; index < dataSetCount(common); ++index)
      if (const proto::Data &data = dataSet(common, index); kind == Graph::TRAIN || data.has_eval())
        sets.emplace(index,
                     must(Dataset::open(dataSetFolder(common, index, job.dataFolder(data.owner())),
                                        job.bundles[data.owner()], kind, index)));
  }

  std::vector<MicroBatch> cut(size_t data, std::span<const uint64_t> rows, int64_t step) const {
    RowLengths paired;
    for (size_t partner : dataSetsPairedWith(common, data))
      paired.merge(sets.at(partner).lengthsOf(rows));
    return must(sets.at(data).cut(rows, step, paired));
  }

  Outputs feed(Machine &machine, const MicroBatch &batch) const {
    return machine.run(int(batch.graph), [&](const auto &name, const auto &spec, auto target) {
      DataName source = resolveDataName(common, common.graphs(int(batch.graph)), name);
      sets.at(source.data).load(batch, source.name, spec, target);
      if (source.name != "tokens")
        return;
      TensorSpec wider{spec.dtype, {spec.shape[0], 2 * spec.shape[1]}};
      std::vector<std::byte> whole(wider.bytes());
      sets.at(source.data).load(batch, source.name, wider, whole);
      auto isSet = [](std::byte byte) { return byte != std::byte(); };
      EXPECT_EQ(std::ranges::count_if(target, isSet), std::ranges::count_if(whole, isSet))
          << "the bucket crops a row of " << name;
    });
  }

private:
  const proto::Bundle &common;
  std::map<size_t, Dataset> sets;
};

void evaluate(const ToyJob &job, Machine &machine, std::span<const size_t> dataSets, int64_t step,
              Results &results) {
  const proto::Bundle &common = job.bundles[0];
  Feeder feeder(job, Graph::EVAL);
  size_t fullWidth = 0;
  for (const Graph &graph : common.graphs())
    fullWidth = std::max<size_t>(fullWidth, graph.axis_sizes().at("sequence"));
  double lossSum = 0, targets = 0;
  auto add = [&](const MicroBatch &batch, Outputs outputs) {
    if (!outputs.contains("loss_sum"))
      return;
    lossSum += elementsOf<float>(outputs["loss_sum"])[0];
    targets += elementsOf<float>(outputs["targets"])[0];
    if (!outputs.contains("predictions"))
      return;
    std::vector predictions = elementsOf<int32_t>(outputs["predictions"]);
    size_t width = common.graphs(int(batch.graph)).axis_sizes().at("sequence");
    results.predictions.resize(common.data().eval().rows() * fullWidth);
    for (size_t i = 0; i < batch.rows.size(); ++i)
      std::copy_n(&predictions[i * width], width,
                  &results.predictions[batch.rows[i].index * fullWidth]);
  };
  results.predictions.clear();
  for (size_t index : dataSets) {
    const proto::Data &data = dataSet(common, index);
    std::vector<uint64_t> all(data.eval().rows());
    std::iota(all.begin(), all.end(), 0);
    for (std::span rest(all); !rest.empty();) {
      std::span rows = rest.first(std::min<size_t>(rest.size(), data.batch_size()));
      rest = rest.subspan(rows.size());
      for (const MicroBatch &batch : feeder.cut(index, rows, step))
        add(batch, feeder.feed(machine, batch));
    }
  }
  if (targets > 0)
    results.evalLosses.emplace_back(step, lossSum / targets);
}

bool isDue(const Graph &graph, int64_t step, int64_t lastStep) {
  if (graph.kind() != Graph::UPDATE ||
      (graph.period() > 0 && step % graph.period() != graph.offset() && step != lastStep))
    return false;
  if (graph.last_step() == 0)
    return graph.first_step() == 0 || graph.first_step() == step;
  return graph.first_step() <= step && step <= graph.last_step();
}

void update(const ToyJob &job, Machine &machine, const std::set<CloudId> &away, int64_t step,
            Results &results) {
  std::map<std::string, float> inputs = {{"learning_rate", job.settings.learningRateAt(step)},
                                         {"clip_norm", job.settings.clipNorm},
                                         {"step", step}};
  for (int graph = 0; graph < job.bundles[0].graphs_size(); ++graph) {
    auto hasPart = [&](CloudId cloud) {
      return job.bundles[cloud].graphs(graph).stages_size() > 0;
    };
    if (!isDue(job.bundles[0].graphs(graph), step, job.settings.steps) ||
        job.bundles[0].graphs(graph).delay() > 0 ||
        (machine.leftSites.empty() && std::ranges::any_of(away, hasPart)))
      continue;
    Outputs outputs = machine.run(graph, [&](auto &name, auto &, auto target) {
      std::memcpy(target.data(), &inputs.at(name), sizeof(float));
    });
    if (outputs.contains("loss"))
      results.losses.emplace_back(step, elementsOf<float>(outputs["loss"])[0]);
  }
}

/// `ends` has the step with which each update that is under way ends. Here all of it runs then.
void updateWithDelay(const ToyJob &job, Machine &machine, int64_t step,
                     std::map<int, int64_t> &ends) {
  int64_t last = job.settings.steps;
  for (int index = 0; const Graph &graph : job.bundles[0].graphs()) {
    if (graph.delay() > 0 && isDue(graph, step, last))
      ends[index] = step == last ? last : std::min(step + graph.delay(), last - 1);
    if (ends[index] == step)
      machine.run(index, nullptr);
    ++index;
  }
}

/// Returns the number of lines.
size_t readLosses(const std::filesystem::path &path,
                  std::vector<std::pair<int64_t, double>> &losses) {
  std::ifstream stream(path);
  size_t lines = 0;
  for (std::string line; std::getline(stream, line); ++lines) {
    std::string loss = line.substr(line.find("\"loss\":") + 7);
    if (!loss.starts_with("null"))
      losses.emplace_back(std::stoll(line.substr(line.find("\"step\":") + 7)), std::stod(loss));
  }
  return lines;
}

} // namespace

std::vector<int64_t> readSteps(const ToyJob &job, CloudId cloud) {
  std::vector<int64_t> steps;
  std::ifstream stream(job.runFolder(cloud) / "metrics.jsonl");
  for (std::string line; std::getline(stream, line);)
    steps.push_back(std::stoll(line.substr(line.find("\"step\":") + 7)));
  return steps;
}

SiteLog readSiteLog(const ToyJob &job, CloudId site) {
  return {job.bundles[0], readFile(job.runFolder(site) / kSitesFile).value_or("")};
}

SiteLog readNewestSiteLog(const ToyJob &job) {
  auto termOf = [&](CloudId site) { return readSiteLog(job, site).term(); };
  return readSiteLog(
      job, std::ranges::max(std::views::iota(CloudId(0), CloudId(job.bundles.size())), {}, termOf));
}

Results computeAlone(const ToyJob &job) {
  const proto::Bundle &common = job.bundles[0];
  const RunSettings &settings = job.settings;
  Feeder feeder(job, Graph::TRAIN);
  Machine machine(job);
  std::map<int, int64_t> ends;
  CodecLog codecs(job.runFolder(job.owner()) / kCodecsFile, common);
  Results results;
  results.stepsRecorded.assign(job.bundles.size(), settings.steps);
  SiteLog sites = readNewestSiteLog(job);
  auto regroupAfter = [&](int64_t step) {
    for (const SiteChange &change : sites.changes())
      if (change.step == step)
        machine.regroup(change);
  };
  regroupAfter(0);
  for (int64_t step = 1; step <= settings.steps; regroupAfter(step++)) {
    machine.codecBits = codecs.at(step);
    std::set<CloudId> away = machine.leftSites;
    for (CloudId cloud = 0; !common.sites_may_leave() && cloud < job.bundles.size(); ++cloud) {
      if (common.clouds(int(cloud)).away_after_seconds() > 0 &&
          std::ranges::count(readSteps(job, cloud), step) == 0) {
        away.insert(cloud);
        --results.stepsRecorded[cloud];
      }
    }
    std::vector<size_t> dataSets;
    for (size_t index = 0; index < dataSetCount(common); ++index)
      if (const proto::Data &data = dataSet(common, index);
          !data.has_paired_with() && !away.contains(data.owner()))
        dataSets.push_back(index);

    for (size_t data : dataSets)
      for (const MicroBatch &batch :
           feeder.cut(data, rowsOfStep(dataSet(common, data), step), step))
        feeder.feed(machine, batch);
    update(job, machine, away, step, results);
    updateWithDelay(job, machine, step, ends);
    if (step == settings.steps || (settings.evalEvery > 0 && step % settings.evalEvery == 0))
      evaluate(job, machine, dataSets, step, results);
  }
  for (CloudId cloud = 0; cloud < job.bundles.size(); ++cloud)
    results.weights.push_back(isFrozen(job.bundles[cloud]) ? "" : machine.weightOf(cloud));
  return results;
}

Results readResults(const ToyJob &job) {
  Results results;
  std::string last = fmt::format("step-{}", job.settings.steps);
  for (CloudId cloud = 0; cloud < job.bundles.size(); ++cloud) {
    std::filesystem::path run = job.runFolder(cloud);
    CheckpointStore store(run / "checkpoints", job.bundles[cloud], cloud);
    // One that was away at the end has stopped short.
    int64_t step = job.settings.steps;
    if (job.bundles[0].clouds(int(cloud)).away_after_seconds() > 0)
      step = store.list().empty() ? 0 : store.list().back().step;
    auto weights = must(SafetensorsFile::open(
        (step > 0 ? store.pathOf(step) : job.bundleFolder(cloud)) / "weights.safetensors"));
    results.weights.emplace_back(
        isFrozen(job.bundles[cloud]) ? "" : asText(weights.find("weight")->bytes));
    results.stepsRecorded.push_back(readLosses(run / "metrics.jsonl", results.losses));
    readLosses(run / "eval.jsonl", results.evalLosses);
    if (auto file = SafetensorsFile::open(run / "predictions" / (last + ".safetensors")))
      results.predictions = elementsOf<int32_t>(asText(file->find("predictions")->bytes));
  }
  return results;
}

void expectCorrectResults(const ToyJob &job, bool mayLackPredictions) {
  Results actual = readResults(job), expected = computeAlone(job);
  EXPECT_EQ(actual.weights, expected.weights);
  EXPECT_EQ(actual.losses, expected.losses);
  EXPECT_EQ(actual.evalLosses, expected.evalLosses);
  if (!mayLackPredictions || !actual.predictions.empty())
    EXPECT_EQ(actual.predictions, expected.predictions);
  EXPECT_EQ(actual.stepsRecorded, expected.stepsRecorded);
}

} // namespace neb::sim
