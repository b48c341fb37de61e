#include "backends/cuda/runtime/CudaDevice.h"

#include "backends/cuda/runtime/Comparison.h"
#include "backends/cuda/runtime/Nccl.h"
#include "backends/cuda/runtime/ProgramFile.h"
#include "support/Files.h"
#include "support/Sha256.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <list>
#include <set>

namespace neb::cuda {
namespace {

/// `nebula train` runs several clouds on one machine, and gives each the cards after the last's.
int firstCard() {
  uint16_t card = 0;
  if (const char *text = std::getenv("NEBULA_FIRST_CARD"))
    std::from_chars(text, text + std::strlen(text), card);
  return card;
}

/// A graph holds its tensors' addresses, so a stage has one for each set that it meets again. The
/// engine's pools hand out the same few in every step.
class GraphCache {
public:
  struct Entry {
    std::vector<DeviceAddress> addresses;
    Owned<api::GraphExec> graph{nullptr, nullptr};
  };

  /// Null if the addresses are new. They are then remembered, in place of those longest unused.
  Entry *recall(const StageBindings &bindings) {
    constexpr size_t kMostEntries = 64;
    std::vector<DeviceAddress> addresses;
    for (auto part : {bindings.arguments, bindings.results, bindings.variables})
      addresses.insert(addresses.end(), part.begin(), part.end());
    if (auto found = std::ranges::find(entries, addresses, &Entry::addresses);
        found != entries.end()) {
      entries.splice(entries.begin(), entries, found);
      return &entries.front();
    }
    entries.push_front({std::move(addresses)});
    if (entries.size() > kMostEntries)
      entries.pop_back();
    return nullptr;
  }

private:
  std::list<Entry> entries;
};

class CudaDevice final : public Device {
public:
  CudaDevice(std::shared_ptr<Gpu> card, format::Program commands, OpObserver observeOp)
      : gpu(std::move(card)), program(std::move(commands)), executor(*gpu, program),
        graphs(program.stages_size()), observeOp(std::move(observeOp)) {}
  ~CudaDevice() override { static_cast<void>(gpu->enter()); }

  Status prepare(const std::string &ptx, const DeviceOptions &options) {
    NEB_TRY(executor.prepare(ptx));
    const char *wanted = std::getenv("NEBULA_ATTENTION");
    if (program.attention_forms().empty() || (wanted && std::string_view(wanted) == "own"))
      return {};
    Status refusal = executor.prepareDnn();
    if (refusal)
      NEB_TRY(adoptDnn(refusal));
    if (!refusal && options.warn)
      options.warn("attention runs in Nebula's own kernel, which is slower than cuDNN's: " +
                   refusal.error().message);
    return {};
  }

  Result<std::unique_ptr<Allocation>> allocate(size_t bytes) override {
    return gpu->allocate(bytes);
  }
  Status upload(std::span<const std::byte> source, DeviceAddress target) override {
    return gpu->upload(source, target);
  }
  Status download(DeviceAddress source, std::span<std::byte> target) override {
    return gpu->download(source, target);
  }
  size_t scratchBytes() const override { return Arena(program).bytes; }
  std::optional<uint64_t> memoryBytes() const override {
    size_t free = 0, total = 0;
    return gpu->enter() && gpu->driver.cuMemGetInfo(&free, &total) == 0 ? free : 0;
  }
  std::optional<uint64_t> peakMemoryBytes() const override { return gpu->measurePeak(); }
  Result<std::unique_ptr<CardCollectives>> join(const DeviceGroup &group) override {
    return joinByNccl(gpu, group);
  }

  Status run(size_t entry, const StageBindings &bindings) override {
    const format::Stage *stage =
        entry < graphs.size() ? &program.stages(static_cast<int>(entry)) : nullptr;
    if (!stage || std::tuple(stage->arguments(), stage->results(), stage->variables()) !=
                      std::tuple(bindings.arguments.size(), bindings.results.size(),
                                 bindings.variables.size()))
      return badInput("the bundle's stage {} does not match its GPU program; compile it again",
                      entry);
    if (stage->steps().empty())
      return {};
    NEB_TRY(gpu->enter());
    // In a stage's first run, the libraries load its kernels.
    std::unique_lock<std::shared_mutex> alone;
    if (startedStages.insert(entry).second)
      alone = gpu->excludeCollectives();
    NEB_TRY(gpu->awaitUploads(executor.stream()));
    Status started = observeOp ? profile(*stage, bindings) : start(*stage, graphs[entry], bindings);
    // Also after a failure, so that nothing runs on tensors that the caller then frees.
    Status finished = executor.finish();
    NEB_TRY(started);
    NEB_TRY(finished);
    return stage->may_diverge() ? checkDivergence() : Status();
  }

private:
  /// Offers cuDNN each form, and compares it with our kernels on that form's first choice.
  Status adoptDnn(Status &refusal) {
    // The two round their probabilities and sums differently, which gives about 0.5%.
    constexpr double kMostDistance = 0.03;
    std::set<uint32_t> tried;
    for (const format::Stage &stage : program.stages())
      for (const format::Step &step : stage.steps())
        for (const format::Command &command : step.commands()) {
          if (!command.has_choice() || !tried.insert(command.choice().form()).second)
            continue;
          if (Status adopted = executor.adoptDnn(command.choice().form()); !adopted) {
            refusal = systemFailure("cuDNN refuses {}: {}", step.label(), adopted.error().message);
            continue;
          }
          NEB_ASSIGN(double distance, compareWays(*gpu, executor, stage, command.choice()));
          if (!(distance <= kMostDistance))
            return systemFailure(
                "cuDNN and Nebula's own kernel differ by {:.0f}% in {}, so one is wrong on this "
                "GPU; set NEBULA_ATTENTION=own, and train so if `neb-run --self-test` then passes",
                100 * distance, step.label());
        }
    return {};
  }

  Status enqueue(const format::Stage &stage, const StageBindings &bindings) {
    for (const format::Step &step : stage.steps())
      NEB_TRY(executor.enqueue(step, bindings));
    return {};
  }

  /// The first run goes without a graph, so cuBLAS has loaded its kernels before any capture.
  Status start(const format::Stage &stage, GraphCache &cache, const StageBindings &bindings) {
    GraphCache::Entry *known = cache.recall(bindings);
    if (!known)
      return enqueue(stage, bindings);
    if (!known->graph) {
      NEB_ASSIGN(known->graph, capture(stage, bindings));
    }
    return gpu->check(gpu->driver.cuGraphLaunch(known->graph.get(), executor.stream()),
                      "launch a graph");
  }

  /// The capture restricts this thread alone, so others may go on copying and allocating.
  Result<Owned<api::GraphExec>> capture(const format::Stage &stage, const StageBindings &bindings) {
    constexpr std::string_view kDoing = "record a graph";
    const api::DriverFunctions &driver = gpu->driver;
    NEB_TRY(gpu->check(driver.cuStreamBeginCapture(executor.stream(), api::kCaptureThisThread),
                       kDoing));
    Status enqueued = enqueue(stage, bindings);
    api::Graph recorded = nullptr;
    int ended = driver.cuStreamEndCapture(executor.stream(), &recorded);
    Owned<api::Graph> graph(recorded, driver.cuGraphDestroy);
    NEB_TRY(enqueued);
    NEB_TRY(gpu->check(ended, kDoing));
    api::GraphExec executable = nullptr;
    NEB_TRY(gpu->check(driver.cuGraphInstantiateWithFlags(&executable, recorded, 0), kDoing));
    return Owned<api::GraphExec>(executable, driver.cuGraphExecDestroy);
  }

  /// Waits for each step, so its time includes that of a launch, and a fault names its step.
  Status profile(const format::Stage &stage, const StageBindings &bindings) {
    NEB_TRY(executor.finish());
    for (const format::Step &step : stage.steps()) {
      auto begin = std::chrono::steady_clock::now();
      NEB_TRY(executor.enqueue(step, bindings));
      if (Status finished = executor.finish(); !finished)
        return systemFailure("{}: {}", step.label(), finished.error().message);
      observeOp(step.label(), begin, std::chrono::steady_clock::now());
    }
    return {};
  }

  Status checkDivergence() {
    int32_t word = 0;
    NEB_TRY(download(executor.divergedWord(), std::as_writable_bytes(std::span(&word, 1))));
    if (std::exchange(word, 0) == 0)
      return {};
    NEB_TRY(upload(std::as_bytes(std::span(&word, 1)), executor.divergedWord()));
    return systemFailure("training has diverged, for the input of `svd` is not finite; lower "
                         "train.learning_rate");
  }

  std::shared_ptr<Gpu> gpu;
  format::Program program;
  Executor executor;
  std::vector<GraphCache> graphs; ///< By stage.
  std::set<size_t> startedStages;
  OpObserver observeOp;
};

} // namespace

Result<std::unique_ptr<Device>> openDevice(const DeviceOptions &options) {
  NEB_ASSIGN(format::Program program, readProgram(options.programFolder / kProgramFile));
  NEB_ASSIGN(Arch arch, findArch(program.arch()));
  std::filesystem::path ptxFile = options.programFolder / kPtxFile;
  NEB_ASSIGN(std::string ptx, readFile(ptxFile));
  if (sha256(ptx) != program.ptx_sha256())
    return badInput("{} is damaged or is not this program's; copy or compile the bundle again",
                    ptxFile.string());
  NEB_ASSIGN(std::shared_ptr<Gpu> gpu, Gpu::open(arch, firstCard() + options.localRank));
  auto device = std::make_unique<CudaDevice>(std::move(gpu), std::move(program), options.observeOp);
  NEB_TRY(device->prepare(ptx, options));
  return device;
}

} // namespace neb::cuda
