// What the job's reader and the passes may know of a backend. They ask this, and never its name.
#pragma once

#include "support/Precision.h"

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

namespace neb {

/// What a job says of a device.
struct DeviceTarget {
  std::string backend; ///< Empty for the default one.
  std::string target;  ///< The processor's instruction set. Empty means that of this machine.
  std::string variant; ///< The value of the backend's `variantKey`.
  Precision precision = Precision::Fp32;
  int64_t threads = 0; ///< Zero for every core.
};

/// What a device does in a second, and how long it takes to start a kernel.
struct Rates {
  double flops = 0, bytes = 0;
  double kernelSeconds = 0;
};

/// What one thread of a processor with `speed = 1` reaches in a large matrix product.
constexpr double kNominalThreadFlops = 90e9;

/// How many times as fast as one thread this many are. Zero stands for a usual number, two.
constexpr double speedUpOf(int64_t threads) {
  return 1 + 0.88 * double((threads ? threads : 2) - 1);
}

/// An SVD of `count` matrices, each of `size` elements and with `side` as its shorter side.
struct SvdSize {
  double count = 0, size = 0, side = 0;

  /// The eigenvectors of the smaller Gram matrix, found by scalar code.
  double flops() const { return count * side * (4 * size + 150 * side * side); }
};

struct Traits {
  /// At `speed = 1`.
  Rates rates;
  /// The arithmetic that its products really get. The compiler rounds to bf16 only if this says so.
  Precision precision = Precision::Fp32;
  /// It is the machine's own processor, so that measuring the machine gives its speed.
  bool isHost = false;
  /// It is a card with memory of its own, and none of its code is built for the host's `target`.
  bool hasOwnMemory = false;
  /// How many times the tokens of a micro-batch that fills one processor it can make use of.
  double microBatchFactor = 1;
  /// The fewest positions in a chunk of logits that repay reading the head's weight again. Zero if
  /// it takes logits whole.
  int64_t leastChunkPositions = 0;
  /// Its products skip the rows that `neb.zero_tail` speaks of.
  bool skipsZeroTails = false;
  /// Its attention holds the scores of all queries and keys at once.
  bool holdsScores = false;
  /// Its products take a frozen weight as it is held; see `ir/Widening.h`.
  bool widensWeights = false;
  /// Its products and its attention write bf16 at less cost than f32.
  bool roundsResults = false;
  /// A product is slow unless each row of its matrices starts at a multiple of so many elements.
  int64_t rowAlignment = 1;
  /// What it takes beside a stage's tensors: always, and at most for the part of a weight that it
  /// has widened or of attention's scores that it keeps.
  double reservedBytes = 0, mostWidenedBytes = 0, mostScoreBytes = 0;
  /// What such a device has free as a rule, if it `hasOwnMemory`.
  int64_t usualMemoryBytes = 0;
  /// Set if an SVD does not run at the device's `rates`.
  std::function<double(const SvdSize &)> svdSeconds;
};

struct Backend {
  std::string_view name;
  /// The key of `[[cloud]]` that only this backend takes, if it has one, and that key's default.
  std::string_view variantKey, usualVariant;
  Traits (*describe)(const DeviceTarget &);
};

/// The default one first.
std::span<const Backend *const> listBackends();

/// Null if there is none of that name.
const Backend *findBackend(std::string_view name);

/// The backend must exist.
inline Traits traitsOf(const DeviceTarget &target) {
  return findBackend(target.backend)->describe(target);
}

} // namespace neb
