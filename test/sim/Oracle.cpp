#include "test/sim/Oracle.h"

#include "runtime/checkpoint/Variables.h"
#include "runtime/data/Dataset.h"
#include "runtime/data/RowOrder.h"
#include "test/sim/HashDevice.h"

#include <gtest/gtest.h>

#include <cstring>
#include <deque>
#include <fstream>
#include <numeric>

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
      for (const proto::Input &input : part(cloud).inputs())
        supply(input.name(), specOf(cloud, input.value()), create(cloud, input.value()));
    Outputs outputs;
    for (CloudId cloud = 0; cloud < job.bundles.size(); ++cloud) {
      for (const proto::Stage &stage : part(cloud).stages())
        demand(cloud, stage.results(0));
      for (const proto::Output &output : part(cloud).outputs())
        outputs[output.name()] =
            asText({demand(cloud, output.value()), specOf(cloud, output.value()).bytes()});
    }
    return outputs;
  }

  Outputs run(const Dataset &data, const MicroBatch &batch) {
    return run(int(batch.graph), [&](const auto &name, const auto &spec, auto target) {
      data.load(batch, name, spec, target);
    });
  }

  std::string weightOf(CloudId cloud) const {
    size_t bytes = toSpec(job.bundles[cloud].variables(0).type()).bytes();
    return std::string(asText({variables[cloud].range(0, 0).start, bytes}));
  }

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
            return demand(receive.peer(), send.value());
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

void evaluate(const ToyJob &job, Machine &machine, int64_t step, Results &results) {
  const proto::Bundle &bundle = job.bundles[job.owner()];
  Dataset data = must(Dataset::open(job.dataFolder(), bundle, Graph::EVAL));
  std::vector<uint64_t> all(bundle.data().eval().rows());
  std::iota(all.begin(), all.end(), 0);
  size_t fullWidth = bundle.graphs(1).axis_sizes().at("sequence");
  results.predictions.assign(all.size() * fullWidth, 0);
  double lossSum = 0, targets = 0;
  for (std::span rest(all); !rest.empty();) {
    std::span rows = rest.first(std::min<size_t>(rest.size(), bundle.data().batch_size()));
    rest = rest.subspan(rows.size());
    for (const MicroBatch &batch : must(data.cut(rows, step))) {
      Outputs outputs = machine.run(data, batch);
      lossSum += elementsOf<float>(outputs["loss_sum"])[0];
      targets += elementsOf<float>(outputs["targets"])[0];
      std::vector predictions = elementsOf<int32_t>(outputs["predictions"]);
      size_t width = bundle.graphs(int(batch.graph)).axis_sizes().at("sequence");
      for (size_t i = 0; i < batch.rows.size(); ++i)
        std::copy_n(&predictions[i * width], width,
                    &results.predictions[batch.rows[i].index * fullWidth]);
    }
  }
  results.evalLosses.emplace_back(step, lossSum / targets);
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

Results computeAlone(const ToyJob &job) {
  const proto::Bundle &bundle = job.bundles[job.owner()];
  const RunSettings &settings = job.settings;
  Dataset data = must(Dataset::open(job.dataFolder(), bundle, Graph::TRAIN));
  Machine machine(job);
  Results results;
  for (int64_t step = 1; step <= settings.steps; ++step) {
    for (const MicroBatch &batch : must(data.cut(rowsOfStep(bundle.data(), step), step)))
      machine.run(data, batch);
    std::map<std::string, float> inputs = {{"learning_rate", settings.learningRateAt(step)},
                                           {"clip_norm", settings.clipNorm},
                                           {"step", step}};
    Outputs outputs = machine.run(bundle.graphs_size() - 1, [&](auto &name, auto &, auto target) {
      std::memcpy(target.data(), &inputs.at(name), sizeof(float));
    });
    results.losses.emplace_back(step, elementsOf<float>(outputs["loss"])[0]);
    if (step == settings.steps || (settings.evalEvery > 0 && step % settings.evalEvery == 0))
      evaluate(job, machine, step, results);
  }
  for (CloudId cloud = 0; cloud < job.bundles.size(); ++cloud)
    results.weights.push_back(machine.weightOf(cloud));
  results.stepsRecorded.assign(job.bundles.size(), settings.steps);
  return results;
}

Results readResults(const ToyJob &job) {
  Results results;
  std::string last = fmt::format("step-{}", job.settings.steps);
  for (CloudId cloud = 0; cloud < job.bundles.size(); ++cloud) {
    std::filesystem::path run = job.runFolder(cloud);
    auto weights = must(SafetensorsFile::open(run / "checkpoints" / last / "weights.safetensors"));
    results.weights.emplace_back(asText(weights.find("weight")->bytes));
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
