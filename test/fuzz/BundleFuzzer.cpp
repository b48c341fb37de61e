// The bundle reader. An input is a bundle.pb. The engine trusts what the reader has checked, so a
// bundle that passes, with its checksums put right, is also run.
#include "test/fuzz/LoneCloud.h"
#include "test/fuzz/Target.h"

namespace neb::fuzz {
namespace {

using sim::must;

constexpr uint64_t kJobSeed = 5;
constexpr size_t kMostBytesToRun = 4096;

bool isSmall(const proto::Bundle &bundle) {
  size_t most = 0;
  auto count = [&](const proto::TensorType &type) {
    // An empty tensor may still have many rows.
    size_t rows = type.shape().empty() ? 0 : type.shape(0);
    most = std::max({most, toSpec(type).bytes(), rows});
  };
  for (const proto::Variable &variable : bundle.variables())
    count(variable.type());
  for (const proto::Graph &graph : bundle.graphs())
    std::ranges::for_each(graph.values(), count);
  return most <= kMostBytesToRun;
}

/// A real device checks a stage's entry against its own program.
void numberEntries(proto::Bundle &bundle) {
  uint32_t entry = 0;
  for (proto::Graph &graph : *bundle.mutable_graphs())
    for (proto::Stage &stage : *graph.mutable_stages())
      stage.set_entry(entry++);
}

} // namespace

bool run(std::string_view input) {
  static sim::ToyJob job(kJobSeed, /*cloudCount=*/1);
  job.settings = {.steps = 1};
  must(writeFile(job.bundleFolder(0) / kBundleFile, input));
  std::ignore = readBundle(job.bundleFolder(0));

  proto::Bundle bundle;
  if (!bundle.ParseFromArray(input.data(), int(input.size())) ||
      !writeBundle(job.bundleFolder(0), bundle))
    return false;
  if (!isSmall(bundle) || Layout(bundle).ranks() > 1)
    return !Program(bundle).graphs.empty();
  numberEntries(bundle);
  std::filesystem::remove_all(job.runFolder(0));
  Result<std::unique_ptr<LoneCloud>> lone = LoneCloud::open(job, 0, bundle);
  if (lone)
    (*lone)->settle();
  return bundle.clouds_size() > 1 || (lone && (*lone)->hasFinished());
}

std::vector<std::string> seeds() {
  std::vector<std::string> inputs;
  using enum sim::Shape;
  for (auto [cloudCount, shape] : {std::pair(1, Pipeline),
                                   {3, Pipeline},
                                   {1, SeveralDataSets},
                                   {2, Paired},
                                   {3, Streams},
                                   {2, DataParallel}}) {
    sim::ToyJob job(kJobSeed, cloudCount, shape);
    if (cloudCount > 1)
      job.mirror(1, 0);
    if (shape == Streams)
      job.allowAway(2, Seconds(1));
    job.writeBundles();
    for (CloudId cloud = 0; cloud < job.bundles.size(); ++cloud)
      inputs.push_back(must(readFile(job.bundleFolder(cloud) / kBundleFile)));
  }
  return inputs;
}

Form form() { return {"neb.proto.Bundle"}; }

} // namespace neb::fuzz
