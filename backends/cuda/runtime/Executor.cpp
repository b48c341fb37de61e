#include "backends/cuda/runtime/Executor.h"

#include "backends/cuda/runtime/DnnAttention.h"
#include "support/Files.h"

#include <array>
#include <bit>

namespace neb::cuda {

Status Executor::checkBlas(int result, std::string_view doing) const {
  if (result == api::kBlasOutOfMemory)
    return gpu.check(api::kOutOfMemory, doing);
  if (result != 0)
    return systemFailure("cuBLAS cannot {}: {}", doing, blas.cublasGetStatusString(result));
  return {};
}

Status Executor::prepare(const std::string &ptx) {
  constexpr std::string_view kDoing = "prepare matrix products";
  NEB_ASSIGN(blas, loadBlas(gpu.driver));
  NEB_ASSIGN(arena, gpu.allocate(layout.bytes));
  NEB_TRY(gpu.upload(asBytes(program.constants()), arena->address() + layout.constants));
  NEB_ASSIGN(work, gpu.createStream());
  api::Blas handle = nullptr;
  NEB_TRY(checkBlas(blas.cublasCreate(&handle), kDoing));
  blasHandle = {handle, blas.cublasDestroy};
  // In this order, since setting the stream forgets the workspace. With a workspace of its own,
  // cuBLAS allocates nothing in a graph, and gives the same bits in every run.
  NEB_TRY(checkBlas(blas.cublasSetStream(handle, stream()), kDoing));
  NEB_TRY(checkBlas(blas.cublasSetWorkspace(handle, arena->address() + layout.blas, kBlasBytes),
                    kDoing));
  // Or else it may add the parts of a long sum in bf16, if that is the result's type.
  NEB_TRY(checkBlas(blas.cublasSetMathMode(handle, api::kOnlyFullSums), kDoing));
  return program.kernels().empty() ? Status() : loadKernels(ptx);
}

Status Executor::prepareDnn() {
  NEB_ASSIGN(dnn, loadDnn());
  int result = dnn.cudnnCreate(&dnnTarget.handle);
  if (result == 0) {
    dnnHandle = {dnnTarget.handle, dnn.cudnnDestroy};
    result = dnn.cudnnSetStream(dnnTarget.handle, stream());
  }
  if (result != 0)
    return systemFailure("cuDNN does not start ({})", dnn.cudnnGetErrorString(result));
  return {};
}

Status Executor::adoptDnn(uint32_t form) {
  NEB_ASSIGN(attentions[form], compileAttention(dnnTarget, program.attention_forms(int(form))));
  return {};
}

Status Executor::loadKernels(const std::string &ptx) {
  constexpr std::string_view kDoing = "load the kernels";
  const api::DriverFunctions &driver = gpu.driver;
  std::array<char, 2048> log{};
  int options[] = {api::kErrorLog, api::kErrorLogBytes};
  // An option's number stands in place of a pointer.
  void *values[] = {log.data(), std::bit_cast<void *>(log.size() - 1)};
  api::Module loaded = nullptr;
  Status status = gpu.check(
      driver.cuModuleLoadDataEx(&loaded, ptx.c_str(), std::size(options), options, values), kDoing);
  if (!status)
    return systemFailure("{}{}{}", status.error().message, log[0] ? ": " : "", log.data());
  module = {loaded, driver.cuModuleUnload};
  for (const format::Kernel &kernel : program.kernels()) {
    api::Function &function = functions.emplace_back();
    NEB_TRY(
        gpu.check(driver.cuModuleGetFunction(&function, loaded, kernel.name().c_str()), kDoing));
    // A launch gets more than 48 KiB only if its kernel has asked.
    if (auto bytes = static_cast<int>(kernel.shared_bytes()))
      NEB_TRY(gpu.check(driver.cuFuncSetAttribute(function, api::kMostSharedBytes, bytes), kDoing));
  }
  return {};
}

api::Pointer Executor::resolve(const format::Word &word, const StageBindings &bindings) const {
  auto start = [&]() -> DeviceAddress {
    switch (word.space()) {
    case format::SPACE_ARGUMENT:
      return bindings.arguments[word.index()];
    case format::SPACE_RESULT:
      return bindings.results[word.index()];
    case format::SPACE_VARIABLE:
      return bindings.variables[word.index()];
    case format::SPACE_SCRATCH:
      return arena->address() + layout.scratch;
    case format::SPACE_CONSTANT:
      return arena->address() + layout.constants;
    case format::SPACE_WORKSPACE:
      return arena->address() + layout.workspace;
    case format::SPACE_DIVERGED:
      return divergedWord();
    default:
      return nullptr;
    }
  };
  return pointerOf(start()) + word.offset();
}

Status Executor::enqueue(const format::Step &step, const StageBindings &bindings) {
  if (Status status = enqueue(step.commands(), bindings); !status)
    return systemFailure("{}: {}", step.label(), status.error().message);
  return {};
}

Status Executor::enqueue(const Commands &commands, const StageBindings &bindings) {
  for (const format::Command &command : commands) {
    const format::Choice &choice = command.choice();
    NEB_TRY(command.has_launch()        ? launch(command.launch(), bindings)
            : command.has_gemm()        ? multiply(command.gemm(), bindings)
            : command.has_attention()   ? attend(command.attention(), bindings)
            : attentions[choice.form()] ? enqueue(choice.by_cudnn(), bindings)
                                        : enqueue(choice.by_own_kernels(), bindings));
  }
  return {};
}

Status Executor::attend(const format::Attention &attention, const StageBindings &bindings) {
  auto at = [&](const format::Word &word) {
    return std::bit_cast<void *>(resolve(word, bindings));
  };
  std::vector<void *> addresses(attention.tensors_size());
  std::ranges::transform(attention.tensors(), addresses.begin(), at);
  if (Status ran = attentions[attention.form()]->run(addresses, at(attention.workspace())); !ran)
    return systemFailure("cuDNN failed: {}", ran.error().message);
  return {};
}

/// The driver copies the arguments before it returns, also into a graph.
Status Executor::launch(const format::Launch &launch, const StageBindings &bindings) {
  arguments.clear();
  argumentAddresses.clear();
  for (const format::Word &word : launch.arguments())
    arguments.push_back(resolve(word, bindings));
  for (api::Pointer &argument : arguments)
    argumentAddresses.push_back(&argument);
  const format::Kernel &kernel = program.kernels(static_cast<int>(launch.kernel()));
  return gpu.check(gpu.driver.cuLaunchKernel(functions[launch.kernel()], launch.blocks(), 1, 1,
                                             kernel.threads(), 1, 1, kernel.shared_bytes(),
                                             stream(), argumentAddresses.data(), nullptr),
                   "launch a kernel");
}

Status Executor::multiply(const format::Gemm &gemm, const StageBindings &bindings) {
  using format::Gemm;
  bool isWide = gemm.arithmetic() == Gemm::F64;
  int sumType = isWide ? api::kRealF64 : api::kRealF32;
  int operandType = gemm.arithmetic() == Gemm::BF16 ? api::kRealBf16 : sumType;
  int resultType = gemm.rounds_result() ? api::kRealBf16 : sumType;
  int compute = isWide                            ? api::kComputeF64
                : gemm.arithmetic() == Gemm::TF32 ? api::kComputeTf32
                                                  : api::kComputeF32;
  // The factors have the type of the arithmetic. With a beta of zero, C is not read.
  static constexpr float kFloats[] = {0, 1};
  static constexpr double kDoubles[] = {0, 1};
  auto factor = [&](bool isOne) -> const void * {
    return isWide ? static_cast<const void *>(&kDoubles[isOne]) : &kFloats[isOne];
  };
  float scale = gemm.scale();
  const void *alpha = gemm.has_scale() && !isWide ? &scale : factor(true);
  auto form = [](const Gemm::Matrices &m) {
    return m.transposed() ? api::kTransposed : api::kPlain;
  };
  auto at = [&](const Gemm::Matrices &m) {
    return std::bit_cast<void *>(resolve(m.start(), bindings));
  };
  const Gemm::Matrices &a = gemm.a(), &b = gemm.b(), &c = gemm.c();
  int result = gemm.batch() == 1
                   ? blas.cublasGemmEx(blasHandle.get(), form(a), form(b), gemm.m(), gemm.n(),
                                       gemm.k(), alpha, at(a), operandType, a.leading(), at(b),
                                       operandType, b.leading(), factor(gemm.accumulate()), at(c),
                                       resultType, c.leading(), compute, api::kAnyAlgorithm)
                   : blas.cublasGemmStridedBatchedEx(
                         blasHandle.get(), form(a), form(b), gemm.m(), gemm.n(), gemm.k(), alpha,
                         at(a), operandType, a.leading(), a.stride(), at(b), operandType,
                         b.leading(), b.stride(), factor(gemm.accumulate()), at(c), resultType,
                         c.leading(), c.stride(), gemm.batch(), compute, api::kAnyAlgorithm);
  return checkBlas(result, "multiply");
}

} // namespace neb::cuda
