// A job file as checked, typed values. docs/job.md describes every key.
//
// Keys that only steer the preparation of text or the export of a Hugging Face model are checked
// here too, and reach the `nebula` command through `Job::json`.
#pragma once

#include "support/Error.h"
#include "support/Units.h"

#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace neb::job {

/// A position in `Job::clouds`.
using CloudId = size_t;

enum class Loss { CrossEntropy, MeanSquaredError, GraphOutput };
enum class Optimizer { AdamW, Sgd };
enum class Schedule { Linear, Constant, Cosine };
enum class SharedInitializers { Tie, Split };

struct Lora {
  int64_t rank = 0;
  double alpha = 0;
  double dropout = 0;
  /// Empty for every linear layer but the model's head.
  std::vector<std::string> targets;
  std::vector<std::string> alsoTrain;
};

struct Model {
  /// Empty when the source is a Hugging Face model, which Python exports first.
  std::filesystem::path onnxFile;
  Loss loss = Loss::CrossEntropy;
  /// The output that holds the loss, for `Loss::GraphOutput`.
  std::string lossOutput;
  /// Position i is scored against label i + 1.
  bool shiftsLabels = false;
  /// The task's scores need the logits themselves, not only the likeliest class.
  bool keepsLogits = false;
  std::vector<std::string> freeze;
  std::optional<Lora> lora;
  std::optional<SharedInitializers> sharedInitializers;
};

struct Data {
  std::vector<std::filesystem::path> train;
  std::vector<std::filesystem::path> eval;
  std::optional<double> evalFraction;
  /// Empty when the job names no prepared folder.
  std::filesystem::path prepared;
  /// The lengths to compile for. If there are none, at most `bucketCount` are chosen.
  std::vector<int64_t> bucketLengths;
  std::optional<int64_t> bucketCount;
  CloudId owner = 0;
  std::vector<CloudId> sharedWith;

  /// Whether the files hold tensors, which need no tokenizer.
  bool isTensors() const { return !train.empty() && train[0].extension() == ".safetensors"; }
};

struct Training {
  /// Exactly one of the two is set.
  std::optional<int64_t> steps;
  std::optional<double> epochs;
  int64_t batchSize = 0;
  /// Unset for `auto`.
  std::optional<int64_t> microBatches;
  Optimizer optimizer = Optimizer::AdamW;
  double learningRate = 0;
  Schedule schedule = Schedule::Linear;
  int64_t warmupSteps = 0;
  double weightDecay = 0;
  double momentum = 0;
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  double clipNorm = 0;
  bool dropout = true;
  bool shuffle = true;
  uint64_t seed = 0;
  int64_t checkpointEvery = 0;
  int64_t evalEvery = 0;
};

struct Partition {
  /// The cloud of each segment of the forward pass, or empty for the compiler's choice.
  std::vector<CloudId> route;
  /// Patterns of the first weight of each segment after the first, or empty.
  std::vector<std::string> cuts;
};

struct Cloud {
  std::string name;
  std::string device;
  /// Unset for every core of the machine that runs the cloud.
  std::optional<int64_t> threads;
  /// Empty for a cloud that only dials out.
  std::string address;
  std::optional<int64_t> memoryBytes;
  std::string target;
};

struct Link {
  CloudId first = 0;
  CloudId second = 0;
  std::optional<Bandwidth> bandwidth;
  std::optional<Seconds> roundTrip;
  /// Unset for `auto`.
  std::optional<std::string> forward;
  std::optional<std::string> backward;
};

struct Job {
  Model model;
  Data data;
  Training train;
  Partition partition;
  std::vector<Cloud> clouds;
  std::vector<Link> links;

  std::map<std::string, std::string, std::less<>> locations;
  /// Every key with its default filled in, and `locations`.
  std::string json;

  /// The place to blame for `key`, such as `job.toml:12` for `train.steps`.
  std::string where(std::string_view key) const;
  /// On failure the message says `names cloud "x"`, for the caller to add a subject to.
  Result<CloudId> findCloud(std::string_view name) const;
};

/// Reads and checks a job. `overrides` are the values of `--set`. Opens no model or data file.
Result<Job> readJob(const std::filesystem::path &file, std::span<const std::string> overrides);

} // namespace neb::job
