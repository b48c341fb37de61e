// Random jobs for `HashDevice`: any acyclic graph of stages over any connected clouds.
#pragma once

#include "runtime/format/BundleFile.h"
#include "runtime/format/Settings.h"
#include "support/Safetensors.h"
#include "test/sim/Fixtures.h"

namespace neb::sim {

struct IntegerTensor {
  NamedSpec named;
  std::vector<int64_t> values;
};

/// Returns the file's digest.
std::string writeTensors(const std::filesystem::path &path,
                         const std::vector<IntegerTensor> &tensors);

enum class Shape {
  Pipeline,
  SeveralDataSets, ///< Three, of which one cloud owns at least two.
  /// Two data sets side by side. If `seed` % 3 is the index of one, its cloud trains nothing.
  Paired,
  Streams, ///< Each other cloud has data and a model of its own, and only sends to cloud 0.
  /// Each cloud trains on data of its own. Their exchange changes its form twice in the run.
  DataParallel,
  Fragments, ///< As `DataParallel`, with all links, and exchanges that run beside the steps.
};

/// Writes each cloud's weights, key and data under `folder/<cloud>/`.
struct ToyJob {
  ToyJob(uint64_t seed, int cloudCount, Shape shape = Shape::Pipeline);

  std::filesystem::path bundleFolder(CloudId cloud) const;
  std::filesystem::path runFolder(CloudId cloud) const;
  std::filesystem::path dataFolder(CloudId cloud) const {
    return bundleFolder(cloud) / kBundleDataFolder;
  }
  std::filesystem::path dataFolder() const { return dataFolder(owner()); }
  CloudId owner() const { return bundles[0].data().owner(); }

  /// Leaves a data set so many rows, which each step takes whole, and no evaluation.
  void resize(size_t data, int rows);
  /// Has `keeper` mirror `cloud`.
  void mirror(CloudId cloud, CloudId keeper);
  /// Lets every link adapt. Each cloud's results then depend on the bits of its links.
  void adapt();
  void allowAway(CloudId cloud, Seconds patience);

  /// Completes the bundles on disk, with keys and the present `settings`, as `neb-run` takes them.
  void writeBundles();

  Shape shape;
  ScratchFolder folder;
  std::vector<proto::Bundle> bundles;
  RunSettings settings;
};

} // namespace neb::sim
