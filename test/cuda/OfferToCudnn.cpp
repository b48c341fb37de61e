// `neb-offer-to-cudnn CARD_JSON PROGRAM...` has the real cuDNN compile each form of attention in
// those programs for a card that is only described, and prints a line for each.
#include "backends/cuda/runtime/DnnAttention.h"
#include "backends/cuda/runtime/Libraries.h"
#include "backends/cuda/runtime/ProgramFile.h"

using namespace neb;

static Status offer(const char *card, std::span<char *> files) {
  NEB_ASSIGN(cuda::api::DnnFunctions dnn, cuda::loadDnn());
  cuda::DnnTarget target = {dnn, nullptr, card};
  for (const char *file : files) {
    NEB_ASSIGN(cuda::format::Program program, cuda::readProgram(file));
    for (const cuda::format::AttentionForm &form : program.attention_forms()) {
      auto compiled = cuda::compileAttention(target, form);
      fmt::print("{}: {}\n", form.is_gradient() ? "gradient" : "result",
                 compiled ? "compiled" : compiled.error().message);
    }
  }
  return {};
}

int main(int count, char **arguments) { // NOLINT(bugprone-exception-escape)
  Status status = offer(arguments[1], {arguments + 2, arguments + count});
  if (!status)
    fmt::print(stderr, "{}\n", status.error().message);
  return status ? 0 : 1;
}
