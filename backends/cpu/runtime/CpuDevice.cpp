#include "backends/cpu/runtime/CpuDevice.h"

#include "backends/cpu/Target.h"
#include "backends/cpu/runtime/Memory.h"
#include "backends/cpu/runtime/PanelGemm.h"
#include "backends/cpu/runtime/Steps.h"
#include "support/Files.h"
#include "support/Sha256.h"

#include <dlfcn.h>

#include <algorithm>

namespace neb::cpu {
namespace {

using Library = std::unique_ptr<void, int (*)(void *)>;

Result<format::Program> readProgram(const std::filesystem::path &path) {
  NEB_ASSIGN(std::string bytes, readFile(path));
  format::Program program;
  if (!program.ParseFromString(bytes))
    return badInput("{} is damaged; copy or compile the bundle again", path.string());
  if (program.version() != kProgramVersion)
    return badInput("{} has format version {}, but this release reads version {}; compile the "
                    "bundle again",
                    path.string(), program.version(), kProgramVersion);
  NEB_ASSIGN(Target target, findTarget(program.target()));
  if (!target.runsHere) {
    NEB_ASSIGN(Target host, findTarget(""));
    return badInput("{} was compiled for {} ({}), which this processor cannot run; give this cloud "
                    "`target = \"{}\"` in the job and compile again",
                    path.string(), target.name, target.instructions, host.name);
  }
  return program;
}

Result<Library> openLibrary(const std::filesystem::path &path, const format::Program &program) {
  // The loader crashes on a file that was cut short.
  NEB_ASSIGN(std::string bytes, readFile(path));
  if (sha256(bytes) != program.library_sha256())
    return badInput("{} is damaged or belongs to another bundle; copy or compile the bundle again",
                    path.string());
  Library library(dlopen(std::filesystem::absolute(path).c_str(), RTLD_NOW), dlclose);
  if (!library)
    return systemFailure("cannot load the kernels: {}", dlerror());
  return library;
}

int mostOperands(const format::Program &program) {
  int most = 0;
  for (const format::Stage &stage : program.stages())
    for (const format::Step &step : stage.steps())
      most = std::max(
          {most, step.kernel().operands_size(), step.attention().kernel().operands_size()});
  return most;
}

Status runStep(const Frame &frame, const format::Step &step) {
  switch (step.work_case()) {
  case format::Step::kKernel:
    runKernel(frame, step.kernel());
    return {};
  case format::Step::kMatmul:
    return runMatmul(frame, step.matmul());
  case format::Step::kRouted:
    runRouted(frame, step.routed());
    return {};
  case format::Step::kMatrixScan:
    return runMatrixScan(frame, step.matrix_scan());
  case format::Step::kAttention:
    return runAttention(frame, step.attention());
  case format::Step::kScatter:
    runScatter(frame, step.scatter());
    return {};
  case format::Step::kCumsum:
    runCumsum(frame, step.cumsum());
    return {};
  case format::Step::kSvd:
    return runSvd(frame, step.svd());
  case format::Step::WORK_NOT_SET:
    break;
  }
  return badInput("step \"{}\" is of an unknown kind; compile the bundle again", step.label());
}

class CpuDevice final : public Device {
public:
  CpuDevice(format::Program program, Library library, const DeviceOptions &options)
      : program(std::move(program)), library(std::move(library)), pool(options.threads),
        observeOp(options.observeOp) {}

  /// Finds the kernels, and takes all the memory that any stage needs.
  Status prepare() {
    for (const std::string &name : program.functions()) {
      functions.push_back(reinterpret_cast<KernelFunction>(dlsym(library.get(), name.c_str())));
      if (!functions.back())
        return badInput("{}; compile the bundle again", dlerror());
    }
    NEB_ASSIGN(scratch, reserve(program.scratch_bytes()));
    NEB_ASSIGN(partialSums, reserve(program.partial_sum_bytes()));
    NEB_ASSIGN(constants, reserve(program.constants().size()));
    std::ranges::copy(asBytes(program.constants()), constants);
    NEB_ASSIGN(Target host, findTarget(""));
    for (int thread = 0, operands = mostOperands(program); thread < pool.size(); ++thread) {
      NEB_ASSIGN(std::byte * bytes, reserve(program.thread_bytes()));
      NEB_ASSIGN(std::byte * workspace, reserve(kPanelWorkspaceBytes));
      threads.push_back({bytes, std::vector<std::byte *>(operands),
                         std::make_unique<Gemm>(host.lanes, workspace)});
    }
    return {};
  }

  Result<std::unique_ptr<Allocation>> allocate(size_t bytes) override {
    return allocatePages(bytes);
  }

  Status upload(std::span<const std::byte> source, DeviceAddress target) override {
    std::ranges::copy(source, target);
    return {};
  }

  Status download(DeviceAddress source, std::span<std::byte> target) override {
    std::copy_n(source, target.size(), target.data());
    return {};
  }

  size_t scratchBytes() const override {
    return program.scratch_bytes() + program.partial_sum_bytes() + program.constants().size() +
           threads.size() * program.thread_bytes();
  }
  bool isHostMemory() const override { return true; }

  Status run(size_t entry, const StageBindings &bindings) override {
    NEB_ASSIGN(const format::Stage *stage, findStage(entry, bindings));
    Frame frame = {pool,    functions, threads,
                   scratch, constants, reinterpret_cast<float *>(partialSums),
                   bindings};
    for (ThreadMemory &thread : threads)
      thread.gemm->treatsRowsAlike = stage->frozen();
    FlushDenormals flush;
    for (const format::Step &step : stage->steps()) {
      auto start = std::chrono::steady_clock::now();
      NEB_TRY(runStep(frame, step));
      if (observeOp)
        observeOp(step.label(), start, std::chrono::steady_clock::now());
    }
    return {};
  }

private:
  Result<std::byte *> reserve(size_t bytes) {
    NEB_ASSIGN(memory.emplace_back(), allocatePages(bytes));
    return memory.back()->address();
  }

  Result<const format::Stage *> findStage(size_t entry, const StageBindings &bindings) const {
    if (entry < static_cast<size_t>(program.stages_size())) {
      const format::Stage &stage = program.stages(static_cast<int>(entry));
      if (bindings.arguments.size() == stage.arguments() &&
          bindings.results.size() == stage.results() &&
          bindings.variables.size() == stage.variables())
        return &stage;
    }
    return badInput("stage {} of the bundle does not match its program; compile the bundle again",
                    entry);
  }

  format::Program program;
  Library library;
  ThreadPool pool;
  OpObserver observeOp;
  std::vector<KernelFunction> functions;
  std::vector<std::unique_ptr<Allocation>> memory;
  std::vector<ThreadMemory> threads;
  std::byte *scratch = nullptr;
  std::byte *partialSums = nullptr;
  std::byte *constants = nullptr;
};

} // namespace

Result<std::unique_ptr<Device>> openDevice(const DeviceOptions &options) {
  NEB_ASSIGN(format::Program program, readProgram(options.programFolder / kProgramFile));
  NEB_ASSIGN(Library library, openLibrary(options.programFolder / kLibraryFile, program));
  if (program.multiplies_bf16() && !hasBf16Instructions() && options.warn)
    options.warn("this processor has no bf16 instructions, so precision \"bf16\" saves memory here "
                 "but no time");
  auto device = std::make_unique<CpuDevice>(std::move(program), std::move(library), options);
  NEB_TRY(device->prepare());
  return device;
}

} // namespace neb::cpu
