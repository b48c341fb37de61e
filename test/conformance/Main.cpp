// neb-write-self-test: compiles the conformance cases for `neb-run --self-test`.
#include "runtime/selftest/SelfTest.h"
#include "support/Files.h"
#include "test/conformance/Suite.h"

using namespace neb;
using namespace neb::conformance;

namespace {

namespace fs = std::filesystem;

constexpr const char *kUsage = R"(Usage: neb-write-self-test DIR TARGET...

Writes the conformance cases with their expected values, and compiles them for each TARGET:
  cpu, cpu:x86-64-v3   This machine's processor, or a cloud's `target`
  cuda:sm_90           A cloud's `arch`
  npu:NPU, npu:CPU     A cloud's `npu_target`
  ir                   Not a device: the stages as text, for neb-translate
)";

Status writeTarget(Suite &suite, llvm::StringRef word, const fs::path &folder,
                   const std::string &group) {
  if (word == "ir") {
    std::string text;
    llvm::raw_string_ostream(text) << *suite.module;
    NEB_TRY(createFolder(folder / "ir" / group));
    NEB_TRY(writeFile(folder / "ir" / (group + ".mlir"), text));
    selftest::Tolerances tolerances;
    for (const Case &test : suite.cases)
      tolerances.emplace_back(test.tolerance);
    return selftest::writeTolerances(folder / "ir" / group, tolerances);
  }
  auto [device, variant] = word.split(':');
  DeviceTarget target = {device.str()};
  (device == "cuda" ? target.variant : device == "npu" ? target.variant : target.target) = variant;
  std::string name = variant.empty() ? device.str() : (device + "." + variant).str();
  return suite.writeProgram(target, folder / name / group);
}

Status write(const fs::path &folder, llvm::ArrayRef<char *> targets) {
  for (llvm::StringRef target : targets)
    if (Suite empty; target != "ir")
      NEB_TRY(writeTarget(empty, target, folder, selftest::kEmptyProgram));
  NEB_TRY(createFolder(folder / selftest::kCasesFolder));
  for (const std::string &group : groupNames()) {
    Suite suite;
    suite.addGroup(group);
    NEB_TRY(suite.writeCases(folder / selftest::kCasesFolder / (group + ".safetensors")));
    for (const char *target : targets)
      NEB_TRY(writeTarget(suite, target, folder, group));
  }
  return {};
}

} // namespace

int main(int argc, char **argv) {
  if (argc < 3 || argv[1][0] == '-') {
    fmt::print(stderr, "{}", kUsage);
    return static_cast<int>(ExitStatus::BadInput);
  }
  Status status = write(argv[1], {argv + 2, argv + argc});
  if (!status)
    fmt::print(stderr, "error: {}\n", status.error().message);
  return static_cast<int>(status ? ExitStatus::Success : status.error().status);
}
