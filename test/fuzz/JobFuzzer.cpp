// The job reader. An input is a job file, in which each line that starts with `--set ` is an
// override; or, if it starts with a brace, both the manifest of prepared data and the figures of a
// probe.
#include "frontends/job/Job.h"
#include "frontends/job/Manifest.h"
#include "support/Files.h"
#include "test/fuzz/Target.h"
#include "test/sim/Fixtures.h"

#include <glob.h>

#include <algorithm>
#include <sstream>

/// Keeps the patterns that the fuzzer makes up from walking this machine's folders.
// NOLINTNEXTLINE(readability-identifier-naming, bugprone-reserved-identifier): the linker's name.
extern "C" int __wrap_glob(const char *, int, int (*)(const char *, int), glob_t *) {
  return GLOB_NOMATCH;
}

namespace neb::fuzz {

using sim::must;

constexpr std::string_view kOverride = "--set ";

constexpr const char *kFullJob = R"toml(
model = { source = "m.onnx", loss = "output:y", freeze = ["a.*"], shared_initializers = "tie" }
data = { train = ["*.safetensors"], eval_fraction = 0.1, buckets = [8, 16], share_with = ["b"] }
partition = { clouds = ["a", "b", "a"], cuts = ["x", "y"] }
[train]
epochs = 1.5
micro_batches = 4
betas = [0.9, 0.99]
peer_timeout = "1min"
[[cloud]]
name = "a"
memory = "16GiB"
[[cloud]]
name = "b"
address = "[::1]:7400"
mirror_to = "a"
devices = 2
[[link]]
between = ["a", "b"]
bandwidth = "10Mbit/s"
rtt = "50ms"
forward = "fp16(svd(0.6))"
phases = [{ from_step = 500, forward = "int8", backward = "bf16" }]
--set train.steps=10
--set cloud.b.threads=2
--set link.0.rtt=
--set model.lora.targets=[q, v]
)toml";

constexpr const char *kManifest = R"({"version": 1, "splits": {
"train": {"file": "t", "rows": 3, "sha256": "0", "lengths": {"sequence": {"7": 2, "64": 1}},
"tensors": {"ids": {"dtype": "I32", "shape": [3, 64], "min": 0, "max": 9}}},
"eval": {"file": "e", "rows": 1, "sha256": "0", "tensors": {}}}})";

constexpr const char *kMeasuredJob = R"(model = { source = "m.onnx", loss = "mse" }
data.train = "t.safetensors"
cloud = [{ name = "a" }, { name = "b" }]
link = [{ between = ["a", "b"] }]
plan.measured = "manifest.json")";

constexpr const char *kMeasurements = R"({"version": 1,
"clouds": {"a": {"speed": 0.5, "memory_bytes": 1000}},
"links": [{"between": ["b", "a"], "bandwidth": 1e7, "rtt": 0.05}]})";

bool run(std::string_view input) {
  static const sim::ScratchFolder folder;
  if (input.starts_with('{')) {
    must(writeFile(folder / job::kManifestFile, input));
    must(writeFile(folder / "job.toml", kMeasuredJob));
    bool isManifest = job::readManifest(folder.path).has_value();
    return job::readJob(folder / "job.toml", {}) || isManifest;
  }
  std::string text;
  std::vector<std::string> overrides;
  std::istringstream lines{std::string(input)};
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(kOverride))
      overrides.push_back(line.substr(kOverride.size()));
    else
      text += line + '\n';
  }
  must(writeFile(folder / "job.toml", text));
  Result<job::Job> job = job::readJob(folder / "job.toml", overrides);
  return job && job->train.settingsFor(/*rows=*/1000).steps > 0;
}

std::vector<std::string> seeds() {
  std::vector<std::string> inputs = {kFullJob, kManifest, kMeasurements};
  for (const auto &example : std::filesystem::directory_iterator(NEBULA_EXAMPLES))
    if (Result<std::string> text = readFile(example.path() / "job.toml"))
      inputs.push_back(*text);
  return inputs;
}

Form form() { return {}; }

} // namespace neb::fuzz
