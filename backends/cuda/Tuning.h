// Sizes that were chosen without a GPU. The kit times others, which it gives the compiler as in
// NEBULA_CUDA_TUNING="share=8 threads=128".
#pragma once

#include <cstdint>
#include <cstdlib>
#include <sstream>
#include <string>

namespace neb::cuda {

/// Tensor cores want each row of bf16 to start at a multiple of 16 bytes.
constexpr int64_t kRowAlignment = 8;
/// What cuBLAS's manual recommends for Hopper, and more than it does for older cards.
constexpr uint64_t kBlasBytes = 32 << 20;

struct Tuning {
  /// The neighbouring elements that a thread of a fused kernel holds: 4 or 8.
  int64_t share = 4;
  /// In a block of a fused kernel.
  int64_t threads = 256;
  /// The most of a weight that is widened at a time.
  int64_t widenedBytes = 128 << 20;
  /// The most of the scores' gradient that cuDNN keeps at a time, unless one head needs more.
  int64_t scoreBytes = 256 << 20;
  /// The fewest in a chunk of logits.
  int64_t chunkPositions = 2048;

  static Tuning current() {
    Tuning tuning;
    const char *text = std::getenv("NEBULA_CUDA_TUNING");
    std::istringstream words(text ? text : "");
    for (std::string name; std::getline(words >> std::ws, name, '=');)
      for (auto [known, size] : {std::pair("share", &tuning.share),
                                 {"threads", &tuning.threads},
                                 {"widened_bytes", &tuning.widenedBytes},
                                 {"score_bytes", &tuning.scoreBytes},
                                 {"chunk_positions", &tuning.chunkPositions}})
        if (name == known)
          words >> *size;
    return tuning;
  }
};

} // namespace neb::cuda
