// What the compiler knows about the data: counts, shapes and ranges, and none of the rows.
// docs/reference/formats.md describes the file.
#pragma once

#include "support/Error.h"
#include "support/TensorNames.h"
#include "support/TensorSpec.h"

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace neb::job {

constexpr std::string_view kManifestFile = "manifest.json";
/// The tensor `lengths.sequence` holds each row's length along the axis `sequence`.
constexpr std::string_view kLengthsPrefix = "lengths.";
/// Of a masked language model: the tokens, and the flags of those that may be masked.
constexpr std::string_view kTokenIds = "input_ids";
constexpr std::string_view kMaskable = "maskable";

/// How much each label's cross-entropy counts in training.
constexpr std::string_view kLabelWeightsInput = "label_weights";
/// An output of a task's graph that training adds to the batch's loss.
constexpr std::string_view kPenaltyOutput = "penalty";

/// The number of rows of each length.
using Histogram = std::map<int64_t, int64_t>;

/// How training is to draw a masked language model's masks.
struct Masking {
  double probability = 0;
  int64_t maskId = 0;
  int64_t vocabulary = 0;
};

struct TensorSummary {
  TensorSpec spec;
  /// For integer tensors. Ignored labels are left out.
  std::optional<int64_t> min;
  std::optional<int64_t> max;
  /// For the training split's `maskable`.
  std::optional<Masking> masking;
};

struct Split {
  /// What errors name: the user's own file if it holds tensors, or else the manifest's entry.
  std::string origin;
  std::string file;
  std::string sha256;
  int64_t rows = 0;
  std::map<std::string, TensorSummary, std::less<>> tensors;
  /// By the name of the axis.
  std::map<std::string, Histogram> lengths;
};

struct Manifest {
  Split train;
  std::optional<Split> eval;

  /// The training split, then the evaluation split if there is one.
  std::vector<const Split *> splits() const;
};

Result<Manifest> readManifest(const std::filesystem::path &folder);
std::string printManifest(const Manifest &manifest);

} // namespace neb::job
