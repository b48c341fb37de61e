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

/// Writes each cloud's weights and key and the owner's data, under `folder/<cloud>/`.
struct ToyJob {
  ToyJob(uint64_t seed, int cloudCount);

  std::filesystem::path bundleFolder(CloudId cloud) const;
  std::filesystem::path runFolder(CloudId cloud) const;
  std::filesystem::path dataFolder() const { return bundleFolder(owner()) / kBundleDataFolder; }
  CloudId owner() const { return bundles[0].data().owner(); }

  /// Has `keeper` mirror `cloud`.
  void mirror(CloudId cloud, CloudId keeper);

  /// Completes the bundles on disk, with keys and the present `settings`, as `neb-run` takes them.
  void writeBundles();

  ScratchFolder folder;
  std::vector<proto::Bundle> bundles;
  RunSettings settings;
};

} // namespace neb::sim
