#include "runtime/probe/DeviceGauge.h"

#include "support/Elements.h"
#include "support/Random.h"
#include "support/Safetensors.h"
#include "support/TensorNames.h"

#include <algorithm>
#include <fstream>
#include <map>

namespace neb {
namespace {

namespace fs = std::filesystem;

/// Ones are valid as ids, labels and masks. Floats vary, since some devices are quicker with zeros.
std::vector<std::byte> madeUp(const TensorSpec &spec) {
  std::vector<std::byte> bytes(spec.bytes());
  if (!isFloat(spec.dtype)) {
    for (size_t offset = 0; offset < bytes.size(); offset += byteWidth(spec.dtype))
      bytes[offset] = std::byte{1};
    return bytes;
  }
  std::vector<float> values(spec.elements());
  for (uint32_t index = 0; float &value : values)
    value = 1 + float(deriveKey(0, index++) % 1024) / 1024;
  convertElements(DType::F32, std::as_bytes(std::span(values)), spec.dtype, bytes);
  return bytes;
}

bool isTimed(const proto::Stage &stage) {
  return stage.device() == 0 && !stage.has_copies_from() && !stage.sliced();
}

double predictedSeconds(const proto::Graph &graph) {
  double seconds = 0;
  for (const proto::Stage &stage : graph.stages())
    seconds += isTimed(stage) ? stage.predicted_seconds() : 0;
  return seconds;
}

/// The graph of that kind with the most work for this cloud.
const proto::Graph &heaviest(const proto::Bundle &bundle, proto::Graph::Kind kind) {
  return *std::ranges::max_element(bundle.graphs(), {}, [kind](const proto::Graph &graph) {
    return graph.kind() == kind && graph.survey() == proto::NO_SURVEY ? predictedSeconds(graph)
                                                                      : -1;
  });
}

/// Some graphs' stages, bound to memory of their own.
class Rehearsal {
public:
  Rehearsal(const proto::Bundle &bundle, Device &device, SafetensorsFile weights)
      : bundle(bundle), device(device), weights(std::move(weights)) {}

  Status add(const proto::Graph &graph, double runsPerStep) {
    values.clear();
    for (const proto::Input &input : graph.inputs())
      if (input.name() == kLearningRateInput) // At zero, so that the weights stay sane.
        NEB_TRY(value(graph, input.value(), /*isFilled=*/false));
    for (const proto::Stage &stage : graph.stages())
      if (isTimed(stage))
        NEB_TRY(bind(graph, acts.emplace_back(Act{&stage, runsPerStep})));
    return {};
  }

  Status runOnce() {
    for (Act &act : acts) {
      auto start = std::chrono::steady_clock::now();
      NEB_TRY(device.run(act.stage->entry(), {act.arguments, act.results, act.variables}));
      act.times.emplace_back(std::chrono::steady_clock::now() - start);
    }
    return {};
  }

  /// Predicted over measured time, or 1 if nothing was predicted.
  double ratio() {
    double predicted = 0, measured = 0;
    for (Act &act : acts) {
      // The first run touches the pages and sets the libraries up.
      std::span later = std::span(act.times).subspan(1);
      std::ranges::sort(later);
      measured += act.runsPerStep * later[(later.size() - 1) / 2].count();
      predicted += act.runsPerStep * act.stage->predicted_seconds();
    }
    return predicted > 0 && measured > 0 ? predicted / measured : 1;
  }

private:
  struct Act {
    const proto::Stage *stage;
    double runsPerStep;
    std::vector<DeviceAddress> arguments, results, variables;
    std::vector<Seconds> times;
  };

  Status bind(const proto::Graph &graph, Act &act) {
    for (uint32_t index : act.stage->operands()) {
      NEB_ASSIGN(act.arguments.emplace_back(), value(graph, index, /*isFilled=*/true));
    }
    for (uint32_t index : act.stage->results()) {
      NEB_ASSIGN(act.results.emplace_back(), value(graph, index, /*isFilled=*/false));
    }
    for (uint32_t index : act.stage->variables()) {
      NEB_ASSIGN(act.variables.emplace_back(), variable(index));
    }
    return {};
  }

  Result<DeviceAddress> allocate(const TensorSpec &spec) {
    NEB_ASSIGN(memory.emplace_back(), device.allocate(std::max(spec.bytes(), kTensorAlignment)));
    return memory.back()->address();
  }

  Result<DeviceAddress> value(const proto::Graph &graph, uint32_t index, bool isFilled) {
    if (values.contains(index))
      return values[index];
    TensorSpec spec = toSpec(graph.values(int(index)));
    NEB_ASSIGN(values[index], allocate(spec));
    if (isFilled)
      NEB_TRY(device.upload(madeUp(spec), values[index]));
    return values[index];
  }

  Result<DeviceAddress> variable(uint32_t index) {
    if (variables.contains(index))
      return variables[index];
    const proto::Variable &declared = bundle.variables(int(index));
    NEB_ASSIGN(variables[index], allocate(toSpec(declared.type())));
    const TensorView *stored = weights.find(declared.name());
    if (stored && stored->spec == toSpec(declared.type()))
      NEB_TRY(device.upload(stored->bytes, variables[index]));
    weights.evict();
    return variables[index];
  }

  const proto::Bundle &bundle;
  Device &device;
  SafetensorsFile weights;
  std::vector<std::unique_ptr<Allocation>> memory;
  std::map<uint32_t, DeviceAddress> values, variables;
  std::vector<Act> acts;
};

/// The number in a file of the kernel's, after the word `label` if there is one.
std::optional<uint64_t> readNumber(const fs::path &path, std::string_view label = "") {
  std::ifstream file(path);
  for (std::string word; word != label && file >> word;) {
  }
  uint64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

} // namespace

Result<double> measureSpeed(const proto::Bundle &bundle, const fs::path &bundleFolder,
                            Device &device, Seconds duration) {
  NEB_ASSIGN(SafetensorsFile weights, SafetensorsFile::open(bundleFolder / kBundleWeightsFile));
  Rehearsal rehearsal(bundle, device, std::move(weights));
  const proto::Graph &train = heaviest(bundle, proto::Graph::TRAIN);
  NEB_TRY(rehearsal.add(train, std::max(1.0, double(bundle.data().batch_size()) / train.rows())));
  NEB_TRY(rehearsal.add(heaviest(bundle, proto::Graph::UPDATE), 1));

  constexpr int kMostRuns = 10'000;
  NEB_TRY(rehearsal.runOnce());
  auto end = std::chrono::steady_clock::now() + duration;
  for (int run = 0; run == 0 || (run < kMostRuns && std::chrono::steady_clock::now() < end); ++run)
    NEB_TRY(rehearsal.runOnce());
  return rehearsal.ratio() * (bundle.speed() > 0 ? bundle.speed() : 1);
}

uint64_t availableHostMemory(const fs::path &root) {
  uint64_t bytes = 1024 * readNumber(root / "proc/meminfo", "MemAvailable:").value_or(0);
  // Containers and batch systems limit memory at any level of either version's hierarchy.
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    bool isUnified = line.starts_with("0::/");
    if (!isUnified && line.find(":memory:/") == std::string::npos)
      continue;
    fs::path folder = root / (isUnified ? "sys/fs" : "sys/fs/cgroup");
    for (const fs::path &part :
         (isUnified ? "cgroup" : "memory") / fs::path(line.substr(line.find('/') + 1))) {
      folder /= part;
      bytes =
          std::min(bytes, readNumber(folder / (isUnified ? "memory.max" : "memory.limit_in_bytes"))
                              .value_or(bytes));
    }
  }
  return bytes;
}

} // namespace neb
