// The readers of a run folder: resuming from it, and carrying it over to a new bundle. An input is
// the folder's files, with a form feed after each.
#include "runtime/checkpoint/CarryOver.h"
#include "support/Sha256.h"
#include "test/fuzz/LoneCloud.h"
#include "test/fuzz/Target.h"

#include <cstring>

namespace neb::fuzz {
namespace {

using sim::must;

constexpr std::array kFiles = {"checkpoints/step-1/weights.safetensors",
                               "checkpoints/step-1/optimizer.safetensors",
                               "checkpoints/step-1/state.json",
                               "run.json",
                               "metrics.jsonl",
                               "eval.jsonl",
                               "summary.json"};
/// These stand for the digests of the first two files, which no fuzzer would find.
constexpr std::array<std::string_view, 2> kDigests = {"WEIGHTS", "OPTIMIZER"};
constexpr std::string_view kEnd = "\n\f\n";

sim::ToyJob &toyJob() {
  static sim::ToyJob job(/*seed=*/5, /*cloudCount=*/1);
  [[maybe_unused]] static const bool isWritten = (job.writeBundles(), true);
  std::filesystem::remove_all(job.runFolder(0));
  return job;
}

bool trainTo(sim::ToyJob &job, int64_t steps) {
  job.settings = {.steps = steps};
  Result<std::unique_ptr<LoneCloud>> lone = LoneCloud::open(job, 0, job.bundles[0]);
  if (lone)
    (*lone)->settle();
  return lone && (*lone)->hasFinished();
}

void replace(std::string &text, std::string_view old, std::string_view with) {
  if (size_t found = text.find(old); found != std::string::npos)
    text.replace(found, old.size(), with);
}

/// A safetensors file that starts with a brace gets the length of its first line put before it.
std::string withHeaderLength(std::string file) {
  uint64_t length = std::min(file.find('\n'), file.size());
  if (!file.starts_with('{'))
    return file;
  return std::string(reinterpret_cast<const char *>(&length), sizeof length) + file;
}

} // namespace

bool run(std::string_view input) {
  sim::ToyJob &job = toyJob();
  std::filesystem::path folder = job.runFolder(0);
  must(createFolder((folder / kFiles[0]).parent_path()));
  std::vector<std::string> digests;
  for (const char *name : kFiles) {
    std::string file(input.substr(0, input.find(kEnd)));
    input.remove_prefix(std::min(input.size(), file.size() + kEnd.size()));
    for (size_t i = 0; i < digests.size(); ++i)
      replace(file, kDigests[i], digests[i]);
    if (digests.size() < kDigests.size())
      digests.push_back(sha256(file = withHeaderLength(file)));
    must(writeFile(folder / name, file));
  }
  Result<EarlierRun> earlier = EarlierRun::open({&folder, 1});
  bool isCarried = earlier && earlier->carryInto(job.bundleFolder(0));
  return trainTo(job, 2) && isCarried;
}

std::vector<std::string> seeds() {
  sim::ToyJob &job = toyJob();
  trainTo(job, 1);
  std::string input;
  std::vector<std::string> digests;
  for (const char *name : kFiles) {
    std::string file = must(readFile(job.runFolder(0) / name));
    for (size_t i = 0; i < digests.size(); ++i)
      replace(file, digests[i], kDigests[i]);
    if (uint64_t length = 0; digests.size() < kDigests.size()) {
      digests.push_back(sha256(file));
      std::memcpy(&length, file.data(), sizeof length);
      // The line break shifts the tensors' bytes, whose values mean nothing to a reader.
      file = file.substr(sizeof length).insert(length, "\n");
    }
    input.append(file).append(kEnd);
  }
  return {input};
}

Form form() { return {}; }

} // namespace neb::fuzz
