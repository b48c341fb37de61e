#include "backends/cuda/runtime/ProgramFile.h"

#include "backends/cuda/runtime/DnnAttention.h"
#include "support/Files.h"

#include <algorithm>

namespace neb::cuda {
namespace {

struct Checker {
  const format::Program &program;
  const format::Stage &stage;
  /// The form of the choice whose way through cuDNN this checks, if it does.
  std::optional<uint32_t> form;

  bool all(const auto &things) const { return std::ranges::all_of(things, *this); }

  bool operator()(const format::Word &word) const {
    return word.index() < (word.space() == format::SPACE_ARGUMENT   ? stage.arguments()
                           : word.space() == format::SPACE_RESULT   ? stage.results()
                           : word.space() == format::SPACE_VARIABLE ? stage.variables()
                                                                    : 1);
  }

  bool operator()(const format::Choice::Tensor &tensor) const {
    return (*this)(tensor.start()) && tensor.bytes() >= (tensor.type() == tensor.TWO_TERMS ? 8 : 2);
  }

  bool operator()(const format::Command &command) const {
    if (const format::Gemm &gemm = command.gemm(); command.has_gemm())
      return all(std::array{gemm.a().start(), gemm.b().start(), gemm.c().start()});
    if (const format::Attention &call = command.attention(); command.has_attention())
      return call.form() == form && all(call.tensors()) && (*this)(call.workspace()) &&
             call.tensors_size() == program.attention_forms(int(call.form())).tensors_size();
    if (const format::Choice &choice = command.choice(); command.has_choice())
      return std::cmp_less(choice.form(), program.attention_forms_size()) &&
             Checker{program, stage, choice.form()}.all(choice.by_cudnn()) &&
             all(choice.by_own_kernels()) && all(choice.inputs()) && all(choice.outputs());
    return command.has_launch() && all(command.launch().arguments()) &&
           std::cmp_less(command.launch().kernel(), program.kernels_size());
  }
};

} // namespace

Result<format::Program> readProgram(const std::filesystem::path &path) {
  NEB_ASSIGN(std::string bytes, readFile(path));
  format::Program program;
  bool isIntact = program.ParseFromString(bytes) && program.version() > 0;
  if (isIntact && program.version() > kProgramVersion)
    return badInput("{} is of the cuda device's format {}, and this release runs up to format {}; "
                    "compile the bundle again",
                    path.string(), program.version(), kProgramVersion);
  isIntact = isIntact && std::ranges::all_of(program.attention_forms(), isSound);
  for (const format::Stage &stage : program.stages())
    for (const format::Step &step : stage.steps())
      isIntact = isIntact && Checker{program, stage}.all(step.commands());
  if (!isIntact)
    return badInput("{} is damaged; copy or compile the bundle again", path.string());
  return program;
}

} // namespace neb::cuda
