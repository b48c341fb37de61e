// Checks the data against the model, from the manifest alone, so that training never meets a row
// that it cannot take.
#pragma once

#include "frontends/job/Batching.h"

namespace neb::job {

/// Checks that each split has a tensor of the right kind and shape for each input.
Status checkShapes(std::span<const ModelInput> inputs, const Manifest &data);

/// Checks that each split has the labels `name` for `loss`, and returns their shape in `bucket`.
/// `target` is the shape that the model's output calls for there, from which they may differ by
/// axes of size 1.
Result<std::vector<int64_t>> fitLabels(std::span<const ModelInput> inputs, const Manifest &data,
                                       std::string_view name, Loss loss, const Bucket &bucket,
                                       std::span<const int64_t> target);

/// Checks that the integer tensor `name` lies in [0, limit), ignored labels aside.
Status checkLimit(const Manifest &data, std::string_view name, int64_t limit);

} // namespace neb::job
