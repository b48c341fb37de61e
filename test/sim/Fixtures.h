// What the simulator, the runtime's tests and the fuzzers all need.
#pragma once

#include "support/Error.h"

#include <filesystem>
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

} // namespace neb::sim
