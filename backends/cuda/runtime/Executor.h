// Puts a program's commands on the GPU's stream of work.
#pragma once

#include "backends/cuda/Program.h"
#include "backends/cuda/runtime/DnnGraph.h"
#include "backends/cuda/runtime/Gpu.h"

namespace neb::cuda {

class Executor {
public:
  using Commands = google::protobuf::RepeatedPtrField<format::Command>;

  /// `program` must outlive this.
  Executor(Gpu &gpu, const format::Program &program)
      : gpu(gpu), program(program), layout(program), attentions(program.attention_forms_size()) {}

  /// Takes the arena, and has the driver assemble the kernels.
  Status prepare(const std::string &ptx);

  Status prepareDnn();
  /// After it, every choice with that form goes through cuDNN. The error says why that refuses.
  Status adoptDnn(uint32_t form);

  /// These return before the commands have run.
  Status enqueue(const format::Step &step, const StageBindings &bindings);
  Status enqueue(const Commands &commands, const StageBindings &bindings);
  Status finish() {
    return gpu.check(gpu.driver.cuStreamSynchronize(stream()), "finish the stage");
  }
  api::Pointer resolve(const format::Word &word, const StageBindings &bindings) const;
  api::Stream stream() const { return work.get(); }
  DeviceAddress divergedWord() const { return arena->address() + layout.diverged; }

private:
  Status loadKernels(const std::string &ptx);
  Status checkBlas(int result, std::string_view doing) const;
  Status launch(const format::Launch &launch, const StageBindings &bindings);
  Status multiply(const format::Gemm &gemm, const StageBindings &bindings);
  Status attend(const format::Attention &attention, const StageBindings &bindings);

  Gpu &gpu;
  const format::Program &program;
  Arena layout;
  api::BlasFunctions blas;
  std::unique_ptr<Allocation> arena;
  Owned<api::Stream> work{nullptr, nullptr};
  Owned<api::Module> module{nullptr, nullptr};
  Owned<api::Blas> blasHandle{nullptr, nullptr};
  api::DnnFunctions dnn;
  Owned<api::Dnn> dnnHandle{nullptr, nullptr};
  DnnTarget dnnTarget{dnn};
  std::vector<std::unique_ptr<DnnGraph>> attentions; ///< By form; null unless cuDNN runs it.
  std::vector<api::Function> functions;
  std::vector<api::Pointer> arguments;
  std::vector<void *> argumentAddresses;
};

} // namespace neb::cuda
