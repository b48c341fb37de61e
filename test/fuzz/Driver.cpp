// Joins a target to libFuzzer.
#include "support/Files.h"
#include "test/fuzz/Mutator.h"

#include <google/protobuf/stubs/logging.h>

using namespace neb;

static std::string_view viewOf(const uint8_t *data, size_t size) {
  return {reinterpret_cast<const char *>(data), size};
}

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier): the runtimes' names.
extern "C" {

/// Debian's MLIR is not instrumented, and so does not undo the poisoning in its own headers.
const char *__asan_default_options() { return "allow_user_poisoning=0"; }

/// Puts the seeds in the first folder on the command line.
int LLVMFuzzerInitialize(int *argc, char ***argv) {
  google::protobuf::SetLogHandler(nullptr);
  for (std::filesystem::path folder : std::span(*argv, *argc)) {
    if (!std::filesystem::is_directory(folder))
      continue;
    for (int index = 0; const std::string &seed : fuzz::seeds())
      sim::must(writeFile(folder / fmt::format("seed-{}", index++), seed));
    break;
  }
  return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  fuzz::run(viewOf(data, size));
  return 0;
}

size_t LLVMFuzzerCustomCrossOver(const uint8_t *data, size_t size, const uint8_t *donor,
                                 size_t donorSize, uint8_t *out, size_t maxSize, unsigned seed) {
  std::string result =
      fuzz::mutate(fuzz::form(), viewOf(data, size), viewOf(donor, donorSize), seed);
  return result.copy(reinterpret_cast<char *>(out), maxSize);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t maxSize, unsigned seed) {
  size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t maxSize);
  if (seed % 3 == 0)
    return LLVMFuzzerMutate(data, size, maxSize);
  return LLVMFuzzerCustomCrossOver(data, size, data, size, data, maxSize, seed);
}

} // extern "C"
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)
