// Random jobs for `HashDevice`: any acyclic graph of stages over any connected clouds.
#pragma once

#include "runtime/format/BundleFile.h"
#include "runtime/format/Settings.h"
#include "support/Safetensors.h"

#include <random>

namespace neb::sim {

/// A folder that goes away with this object. It is in memory where that is possible.
class ScratchFolder {
public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder &) = delete;
  ~ScratchFolder();
  std::filesystem::path operator/(const std::filesystem::path &name) const { return path / name; }

  std::filesystem::path path;
};

/// Gives the value, or throws the error, which fails the test.
template <typename T>
T must(Result<T> result) {
  if (!result)
    throw std::runtime_error(result.error().message);
  if constexpr (!std::is_void_v<T>)
    return std::move(*result);
}

struct IntegerTensor {
  NamedSpec named;
  std::vector<int64_t> values;
};

/// Returns the file's digest.
std::string writeTensors(const std::filesystem::path &path,
                         const std::vector<IntegerTensor> &tensors);

/// Draws alike on every platform, which the standard's distributions do not.
class Dice {
public:
  explicit Dice(uint64_t seed) : engine(seed) {}
  int between(int least, int most) { return least + int(engine() % (most - least + 1)); }
  bool chance(double probability) { return fraction() < probability; }
  double fraction() { return double(engine() >> 11) * 0x1p-53; }
  uint64_t bits() { return engine(); }

private:
  std::mt19937_64 engine;
};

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
