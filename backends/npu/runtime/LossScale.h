// Loss scaling, which keeps gradients within fp16's narrow range.
//
// A backward graph is linear in the gradients that it takes. So the host multiplies those by a
// power of two, and divides what comes back. The scale follows from the gradients at hand: no other
// cloud and no checkpoint need know it, and a run still repeats bit for bit.
#pragma once

#include "support/Error.h"

#include <functional>
#include <span>
#include <vector>

namespace neb::npu {

struct ScaledTensors {
  struct Input {
    std::span<const float> given;
    std::span<float> scaled; ///< What the graph reads.
  };
  std::vector<Input> inputs;
  std::vector<std::span<float>> outputs;
  /// Where the graph leaves the number of gradients that overflowed inside it, if it does.
  const float *overflows = nullptr;
};

/// Runs a graph on scaled inputs, and leaves true gradients in its outputs. After an overflow it
/// runs the graph again with a smaller scale, so no step is skipped. What is not finite at any
/// scale stays so, and stops the run as on any other device.
Status runScaled(const ScaledTensors &tensors,
                 const std::function<Status(bool isRepeat)> &runGraph);

} // namespace neb::npu
