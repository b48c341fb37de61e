// The graph inputs and outputs that mean something to the runtime.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace neb {

constexpr std::string_view kLabelsInput = "labels";
/// The label that stands for none.
constexpr int64_t kIgnoredLabel = -100;
constexpr std::string_view kRowWeightsInput = "row_weights";
constexpr std::string_view kRowKeysInput = "row_keys";
/// Where each row stands among those of its round, and in its split. Both are -1 for a filler.
constexpr std::string_view kRowPlacesInput = "row_places";
constexpr std::string_view kRowNumbersInput = "row_numbers";

constexpr std::string_view kLearningRateInput = "learning_rate";
constexpr std::string_view kClipNormInput = "clip_norm";
constexpr std::string_view kStepInput = "step";
/// 1 in a run's last step, and else 0.
constexpr std::string_view kIsLastStepInput = "is_last_step";
/// With a cloud's name after it: 1 while training goes on without that cloud, and else 0.
constexpr std::string_view kIsAwayPrefix = "is_away/";

/// Starts the names of inputs that give the `quantizerStep` of a link whose codec adapts.
constexpr std::string_view kCodecStepPrefix = "codec_step/";

constexpr std::string_view kLossOutput = "loss";
constexpr std::string_view kGradientNormOutput = "gradient_norm";
/// Starts the names of outputs that give a codec's error relative to its tensor.
constexpr std::string_view kCodecErrorPrefix = "codec_error.";

constexpr std::string_view kLossSumOutput = "loss_sum";
constexpr std::string_view kTargetsOutput = "targets";
constexpr std::string_view kCorrectOutput = "correct";
constexpr std::string_view kPredictionsOutput = "predictions";
/// `[3, classes]`: how often each is the label, the prediction, and both.
constexpr std::string_view kClassCountsOutput = "class_counts";
/// Starts the names of outputs that, divided by the targets, give a score of the remaining name.
constexpr std::string_view kScoreSumPrefix = "sum/";

/// Starts the names of outputs that hold an index that is out of bounds, or zero if there is none.
/// The rest of the name says whose bounds those are.
constexpr std::string_view kBadIndexPrefix = "bad_index/";

/// An output `stream/x` is to become the input `x` of a model that returns no gradient.
constexpr std::string_view kStreamPrefix = "stream/";

/// Whether the runtime makes this input, in place of reading it from the data.
constexpr bool isBatchInput(std::string_view name) {
  return name == kRowWeightsInput || name == kRowKeysInput || name == kRowPlacesInput ||
         name == kRowNumbersInput;
}

/// A link, by its two clouds in the job's order.
inline std::string nameLink(std::string_view first, std::string_view second) {
  return std::string(first).append("/").append(second);
}

constexpr bool isIndexCheck(std::string_view name) { return name.starts_with(kBadIndexPrefix); }

/// Whether an evaluation sums this output over micro-batches. The others, index checks aside, are
/// per row.
constexpr bool isSummedOutput(std::string_view name) {
  return name == kLossSumOutput || name == kTargetsOutput || name == kCorrectOutput ||
         name == kClassCountsOutput || name.starts_with(kScoreSumPrefix);
}

} // namespace neb
