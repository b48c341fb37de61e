#include "backends/npu/runtime/NpuDevice.h"

#include "backends/cpu/runtime/CpuDevice.h"
#include "backends/npu/Program.h"
#include "backends/npu/runtime/LossScale.h"
#include "backends/npu/runtime/OpenVino.h"
#include "support/Files.h"
#include "support/Sha256.h"

namespace neb::npu {
namespace {

using format::Place;
using Places = google::protobuf::RepeatedPtrField<Place>;

bool isConsistent(const format::Program &program, const format::Stage &stage) {
  auto fitsScratch = [&](uint64_t offset, uint64_t bytes) {
    return offset <= program.scratch_bytes() && bytes <= program.scratch_bytes() - offset;
  };
  auto exists = [&](const Place &place) {
    switch (place.space()) {
    case Place::ARGUMENT:
      return place.index() < stage.arguments();
    case Place::RESULT:
      return place.index() < stage.results();
    case Place::VARIABLE:
      return place.index() < stage.variables();
    default:
      return fitsScratch(place.index(), place.bytes());
    }
  };
  for (const format::Part &part : stage.parts()) {
    if (!part.on_host() && part.entry() >= static_cast<size_t>(program.graphs_size()))
      return false;
    for (const Places *places : {&part.arguments(), &part.results(), &part.variables()})
      for (const Place &place : *places)
        if (!exists(place) || (places != &part.results() && place.is_gradient() &&
                               !fitsScratch(place.scaled_offset(), place.bytes())))
          return false;
  }
  return true;
}

Result<format::Program> readProgram(const std::filesystem::path &path) {
  NEB_ASSIGN(std::string bytes, readFile(path));
  format::Program program;
  bool isSound = program.ParseFromString(bytes);
  if (isSound && program.version() != kProgramVersion)
    return badInput("{} has format version {}, but this release reads version {}; compile the "
                    "bundle again",
                    path.string(), program.version(), kProgramVersion);
  for (const format::Stage &stage : program.stages())
    isSound &= isConsistent(program, stage);
  if (!isSound)
    return badInput("{} is damaged; copy or compile the bundle again", path.string());
  return program;
}

/// In the order of a graph's inputs and outputs.
std::array<const Places *, 3> portsOf(const format::Part &part) {
  return {&part.arguments(), &part.variables(), &part.results()};
}

std::span<float> asFloats(std::span<std::byte> bytes) {
  return {reinterpret_cast<float *>(bytes.data()), bytes.size() / sizeof(float)};
}

/// The last output of a graph that `counts_overflows`.
struct Overflows {
  float activations = 0, gradients = 0;
};

/// An NPU shares the host's memory, so every tensor lives where the host's backend puts it.
class NpuDevice final : public Device {
public:
  NpuDevice(format::Program program, OpenVino openVino, std::unique_ptr<Device> host,
            OpObserver observeOp)
      : program(std::move(program)), host(std::move(host)), openVino(std::move(openVino)),
        observeOp(std::move(observeOp)) {}

  /// Compiles every graph now, so that one which the device refuses shows before the first step.
  Status prepare(const std::filesystem::path &folder, const Target &target) {
    hasFp16Range = target.computesInFp16();
    NEB_ASSIGN(scratch, host->allocate(program.scratch_bytes()));
    for (int entry = 0; entry < program.graphs_size(); ++entry) {
      std::filesystem::path path = folder / graphFile(entry);
      NEB_ASSIGN(std::string model, readFile(path));
      if (sha256(model) != program.graphs(entry))
        return badInput("{} is damaged or belongs to another bundle; copy or compile the bundle "
                        "again",
                        path.string());
      Result<CompiledGraph> graph = openVino.compile(model);
      if (!graph)
        return systemFailure("cannot compile {} for {}: {}", path.string(), program.target(),
                             graph.error().message);
      graphs.push_back(std::move(*graph));
      if (target.isProcessor())
        NEB_TRY(runOnZeros(entry));
    }
    return {};
  }

  Result<std::unique_ptr<Allocation>> allocate(size_t bytes) override {
    return host->allocate(bytes);
  }
  Status upload(std::span<const std::byte> source, DeviceAddress target) override {
    return host->upload(source, target);
  }
  Status download(DeviceAddress source, std::span<std::byte> target) override {
    return host->download(source, target);
  }
  size_t scratchBytes() const override { return program.scratch_bytes() + host->scratchBytes(); }
  bool isHostMemory() const override { return true; }

  Status run(size_t entry, const StageBindings &bindings) override {
    const format::Stage *stage = entry < static_cast<size_t>(program.stages_size())
                                     ? &program.stages(static_cast<int>(entry))
                                     : nullptr;
    if (!stage || bindings.arguments.size() != stage->arguments() ||
        bindings.results.size() != stage->results() ||
        bindings.variables.size() != stage->variables())
      return badInput("stage {} of the bundle does not match its program; compile the bundle again",
                      entry);
    for (const format::Part &part : stage->parts())
      NEB_TRY(part.on_host() ? runOnHost(part, bindings) : runGraph(*stage, part, bindings));
    return {};
  }

private:
  /// Until its first run, a graph on the CPU device holds two spare copies of its inputs, weights
  /// included. Running each at once lets the next one reuse that memory.
  Status runOnZeros(size_t entry) {
    for (const format::Stage &stage : program.stages()) {
      for (const format::Part &part : stage.parts()) {
        if (part.on_host() || part.entry() != entry)
          continue;
        std::vector<std::vector<std::byte>> zeros;
        for (const Places *places : portsOf(part))
          for (const Place &place : *places)
            zeros.emplace_back(place.bytes());
        if (part.counts_overflows())
          zeros.emplace_back(sizeof(Overflows));
        return graphs[entry].run(std::vector<std::span<std::byte>>(zeros.begin(), zeros.end()));
      }
    }
    return {};
  }

  DeviceAddress addressOf(const Place &place, const StageBindings &bindings) const {
    switch (place.space()) {
    case Place::ARGUMENT:
      return bindings.arguments[place.index()];
    case Place::RESULT:
      return bindings.results[place.index()];
    case Place::VARIABLE:
      return bindings.variables[place.index()];
    default:
      return scratch->address() + place.index();
    }
  }

  Status runOnHost(const format::Part &part, const StageBindings &bindings) {
    auto addressesOf = [&](const Places &places) {
      std::vector<DeviceAddress> addresses;
      for (const Place &place : places)
        addresses.push_back(addressOf(place, bindings));
      return addresses;
    };
    return host->run(part.entry(), {addressesOf(part.arguments()), addressesOf(part.results()),
                                    addressesOf(part.variables())});
  }

  Status runGraph(const format::Stage &stage, const format::Part &part,
                  const StageBindings &bindings) {
    std::vector<std::span<std::byte>> tensors;
    ScaledTensors gradients;
    for (const Places *places : portsOf(part)) {
      for (const Place &place : *places) {
        std::span<std::byte> &tensor =
            tensors.emplace_back(addressOf(place, bindings), place.bytes());
        if (!place.is_gradient())
          continue;
        if (places == &part.results()) {
          gradients.outputs.push_back(asFloats(tensor));
        } else {
          std::span<std::byte> scaled(scratch->address() + place.scaled_offset(), place.bytes());
          gradients.inputs.push_back({asFloats(std::exchange(tensor, scaled)), asFloats(scaled)});
        }
      }
    }
    overflows = {};
    if (part.counts_overflows())
      tensors.push_back(std::as_writable_bytes(std::span(&overflows, 1)));
    if (hasFp16Range)
      gradients.overflows = &overflows.gradients;
    return runScaled(gradients, [&](bool isRepeat) -> Status {
      auto start = std::chrono::steady_clock::now();
      NEB_TRY(graphs[part.entry()].run(tensors));
      if (observeOp)
        observeOp(fmt::format("graph {}{}", stage.name(), isRepeat ? " after overflow" : ""), start,
                  std::chrono::steady_clock::now());
      if (hasFp16Range && overflows.activations != 0)
        return systemFailure(
            "an activation or a weight is beyond {:.0f}, the largest number of an NPU's fp16, so "
            "the run stopped before that could change a weight or a score; if the loss was rising, "
            "lower train.learning_rate, and otherwise give these layers to another kind of device",
            kLargestFp16);
      return {};
    });
  }

  format::Program program;
  std::unique_ptr<Device> host;
  std::unique_ptr<Allocation> scratch;
  OpenVino openVino;
  std::vector<CompiledGraph> graphs;
  OpObserver observeOp;
  bool hasFp16Range = false;
  Overflows overflows;
};

} // namespace

Result<std::unique_ptr<Device>> openDevice(const DeviceOptions &options) {
  NEB_ASSIGN(format::Program program, readProgram(options.programFolder / kProgramFile));
  NEB_ASSIGN(Target target, findTarget(program.target()));
  NEB_ASSIGN(OpenVino openVino, OpenVino::open(target, options.threads));
  DeviceOptions hostOptions = options;
  hostOptions.programFolder /= kHostFolder;
  NEB_ASSIGN(std::unique_ptr<Device> host, cpu::openDevice(hostOptions));
  auto device = std::make_unique<NpuDevice>(std::move(program), std::move(openVino),
                                            std::move(host), options.observeOp);
  NEB_TRY(device->prepare(options.programFolder, target));
  return device;
}

} // namespace neb::npu
