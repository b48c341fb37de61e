// Puts a program's commands on the GPU's stream of work.
#pragma once

#include "backends/cuda/Program.h"
#include "backends/cuda/runtime/Gpu.h"

namespace neb::cuda {

class Executor {
public:
  /// `program` must outlive this.
  Executor(Gpu &gpu, const format::Program &program)
      : gpu(gpu), program(program), layout(program) {}

  /// Takes the arena, and has the driver assemble the kernels.
  Status prepare(const std::string &ptx);

  /// Returns before the step has run.
  Status enqueue(const format::Step &step, const StageBindings &bindings);
  api::Stream stream() const { return work.get(); }
  DeviceAddress divergedWord() const { return arena->address() + layout.diverged; }

private:
  Status loadKernels(const std::string &ptx);
  Status checkBlas(int result, std::string_view doing) const;
  api::Pointer resolve(const format::Word &word, const StageBindings &bindings) const;
  Status launch(const format::Launch &launch, const StageBindings &bindings);
  Status multiply(const format::Gemm &gemm, const StageBindings &bindings);

  Gpu &gpu;
  const format::Program &program;
  Arena layout;
  api::BlasFunctions blas;
  std::unique_ptr<Allocation> arena;
  Owned<api::Stream> work{nullptr, nullptr};
  Owned<api::Module> module{nullptr, nullptr};
  Owned<api::Blas> blasHandle{nullptr, nullptr};
  std::vector<api::Function> functions;
  std::vector<api::Pointer> arguments;
  std::vector<void *> argumentAddresses;
};

} // namespace neb::cuda
