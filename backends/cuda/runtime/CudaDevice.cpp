#include "backends/cuda/runtime/CudaDevice.h"

#include "backends/cuda/runtime/Executor.h"
#include "backends/cuda/runtime/Nccl.h"
#include "support/Files.h"
#include "support/Sha256.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <list>

namespace neb::cuda {
namespace {

/// `nebula train` runs several clouds on one machine, and gives each the cards after the last's.
int firstCard() {
  uint16_t card = 0;
  if (const char *text = std::getenv("NEBULA_FIRST_CARD"))
    std::from_chars(text, text + std::strlen(text), card);
  return card;
}

/// Whether a command names only kernels and tensors that there are.
bool isSound(const format::Program &program, const format::Stage &stage,
             const format::Command &command) {
  auto exists = [&](const format::Word &word) {
    return word.index() < (word.space() == format::SPACE_ARGUMENT   ? stage.arguments()
                           : word.space() == format::SPACE_RESULT   ? stage.results()
                           : word.space() == format::SPACE_VARIABLE ? stage.variables()
                                                                    : 1);
  };
  if (const format::Gemm &gemm = command.gemm(); command.has_gemm())
    return exists(gemm.a().start()) && exists(gemm.b().start()) && exists(gemm.c().start());
  return command.has_launch() && std::cmp_less(command.launch().kernel(), program.kernels_size()) &&
         std::ranges::all_of(command.launch().arguments(), exists);
}

Result<format::Program> readProgram(const std::filesystem::path &path) {
  NEB_ASSIGN(std::string bytes, readFile(path));
  format::Program program;
  bool isIntact = program.ParseFromString(bytes);
  if (isIntact && program.version() != kProgramVersion)
    return badInput("{} is of the cuda device's format {}, and this release runs format {}; "
                    "compile the bundle again",
                    path.string(), program.version(), kProgramVersion);
  for (const format::Stage &stage : program.stages())
    for (const format::Step &step : stage.steps())
      for (const format::Command &command : step.commands())
        isIntact = isIntact && isSound(program, stage, command);
  if (!isIntact)
    return badInput("{} is damaged; copy or compile the bundle again", path.string());
  return program;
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

  Status prepare(const std::string &ptx) { return executor.prepare(ptx); }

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
  Result<std::unique_ptr<Collectives>> joinReplicas(const ReplicaGroup &group) override {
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
    NEB_TRY(gpu->awaitUploads(executor.stream()));
    Status started = observeOp ? profile(*stage, bindings) : start(*stage, graphs[entry], bindings);
    // Also after a failure, so that nothing runs on tensors that the caller then frees.
    Status finished = finish();
    NEB_TRY(started);
    NEB_TRY(finished);
    return stage->may_diverge() ? checkDivergence() : Status();
  }

private:
  Status finish() {
    return gpu->check(gpu->driver.cuStreamSynchronize(executor.stream()), "finish the stage");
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
    NEB_TRY(finish());
    for (const format::Step &step : stage.steps()) {
      auto begin = std::chrono::steady_clock::now();
      NEB_TRY(executor.enqueue(step, bindings));
      if (Status finished = finish(); !finished)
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
  NEB_TRY(device->prepare(ptx));
  return device;
}

} // namespace neb::cuda
