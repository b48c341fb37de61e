#include "backends/Traits.h"

#include "backends/cuda/Tuning.h"

#include <array>
#include <cmath>

namespace neb::cuda {
namespace {

/// The dense peaks and memory bandwidths that NVIDIA states for the A100, A40, L40S, H100 and B200.
/// Desktop cards of `sm_120` count as an L40S. The memory is about what CUDA leaves free on each
/// generation's commonest card: the A100 of 40 GB, the A10 or RTX 3090, the L4 or RTX 4090, the
/// H100, B200 and RTX 5090.
struct Card {
  std::string_view arch;
  std::array<double, 3> flops; ///< By `Precision`.
  double bytes, multiprocessors, fp64;
  int64_t gigabytes;
};
constexpr std::array<Card, 6> kCards{
    {{"sm_90", {67e12, 495e12, 989e12}, 3.35e12, 132, 34e12, 80},
     {"sm_80", {19.5e12, 156e12, 312e12}, 1.9e12, 108, 9.7e12, 40},
     {"sm_86", {37.4e12, 74.8e12, 150e12}, 0.7e12, 84, 0.58e12, 23},
     {"sm_89", {91.6e12, 183e12, 362e12}, 0.86e12, 142, 1.4e12, 23},
     {"sm_100", {75e12, 1130e12, 2250e12}, 7.7e12, 148, 37e12, 180},
     {"sm_120", {91.6e12, 183e12, 362e12}, 0.86e12, 142, 1.4e12, 32}}};

/// The share of a card's peaks that training is taken to reach.
constexpr double kYield = 0.5;

Traits describe(const DeviceTarget &target) {
  Card card = kCards.front();
  for (const Card &known : kCards)
    if (known.arch == target.variant)
      card = known;
  // One multiprocessor takes each matrix through some ten sweeps of Jacobi rotations, in f64.
  auto svdSeconds = [card](const SvdSize &svd) {
    return std::ceil(svd.count / card.multiprocessors) * 60 * std::pow(svd.side, 3) /
           (kYield * card.fp64 / card.multiprocessors);
  };
  Precision precision = target.precision == Precision::Int8 ? Precision::Fp32 : target.precision;
  Tuning tuning = Tuning::current();
  return {.rates = {kYield * card.flops[static_cast<size_t>(precision)], kYield * card.bytes, 3e-6},
          .precision = precision,
          .hasOwnMemory = true,
          .microBatchFactor = 32,
          .leastChunkPositions = tuning.chunkPositions,
          .widensWeights = true,
          .roundsResults = precision == Precision::Bf16,
          .rowAlignment = kRowAlignment,
          .reservedBytes = kBlasBytes,
          .mostWidenedBytes = double(tuning.widenedBytes),
          .mostScoreBytes = double(tuning.scoreBytes),
          .usualMemoryBytes = card.gigabytes * 1'000'000'000,
          .svdSeconds = svdSeconds};
}

} // namespace

extern const Backend kBackend{"cuda", "arch", kCards.front().arch, describe};

} // namespace neb::cuda
