// A job file as checked, typed values. docs/reference/job.md describes every key.
//
// Keys that only steer the preparation of text or the export of a Hugging Face model are checked
// here too, and reach the `nebula` command through `Job::json`.
#pragma once

#include "backends/Traits.h"
#include "runtime/format/Settings.h"
#include "support/Codec.h"
#include "support/Error.h"
#include "support/Precision.h"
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

enum class Loss { CrossEntropy, MeanSquaredError, GraphOutput, None };
enum class SharedInitializers { Tie, Split };
enum class Schedule { Auto, Blocking, GPipe, OneForwardOneBackward };

struct Lora {
  int64_t rank = 0;
  double alpha = 0;
  double dropout = 0;
  /// Empty for every linear layer but the model's head.
  std::vector<std::string> targets;
  std::vector<std::string> alsoTrain;
  /// Its targets and first values are those of `model.adapter`, which lie beside the export.
  bool continuesAdapter = false;
};

struct LowRankSplit {
  /// Counted from 1.
  int64_t block = 0;
  int64_t rank = 0;
};

struct Optimizer {
  enum class Kind { AdamW, Sgd, AdamW8Bit };
  Kind kind = Kind::AdamW;
  double weightDecay = 0;
  double momentum = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  /// Multiplies the job's learning rate.
  double rateFactor = 1;
  bool decaysBiasesAndNorms = true;
};

/// Where a model stands among several.
struct Member {
  std::string name;
  /// Its place among the job's [[model]] tables.
  size_t position = 0;
  CloudId cloud = 0;
  /// The name of its own data set, or empty.
  std::string data;
  /// The names of the earlier models whose outputs it takes.
  std::vector<std::string> sources;
  /// For some of its inputs, the output of another name that feeds it.
  std::map<std::string, std::string> renames;

  std::string outputFor(const std::string &input) const;
};

struct Model {
  /// Unset for a job's only model.
  std::optional<Member> member;
  /// Empty when the source is a Hugging Face model, which Python exports first.
  std::filesystem::path onnxFile;
  /// Empty if the job gives a loss in its place.
  std::string task;
  Loss loss = Loss::CrossEntropy;
  /// The output that holds the loss, for `Loss::GraphOutput`.
  std::string lossOutput;
  /// If not empty, that output holds each row's sum, and this one counts the row's targets.
  std::string targetsOutput;
  /// Position i is scored against label i + 1.
  bool shiftsLabels = false;
  /// The task's scores need the logits themselves, not only the likeliest class.
  bool keepsLogits = false;
  /// Further outputs that hold each row's sum of something to report.
  std::vector<std::string> scores;
  /// Its task has one class for each row.
  bool classifiesRows = false;
  /// False if its task compares the model with itself, which dropout would blur.
  bool takesDropout = true;
  bool startsAtRandom = false;
  std::vector<std::string> freeze;
  std::optional<Lora> lora;
  /// 8 or 4 if frozen weights are quantized, and else 0.
  int quantizedBits = 0;
  std::optional<LowRankSplit> lowRankSplit;
  std::optional<SharedInitializers> sharedInitializers;
  Optimizer optimizer;

  /// The key of the job that sets `name` for this model, such as `model.1.source`.
  std::string keyOf(std::string_view name) const;
  /// A graph that sums its own loss cannot leave filler rows out of it.
  bool needsExactRows() const { return loss == Loss::GraphOutput && targetsOutput.empty(); }
  /// Its name, if it is one of several.
  std::string scope() const { return member ? member->name : ""; }
  /// What the names of its variables start with.
  std::string prefix() const { return member ? member->name + "/" : ""; }
};

struct Data {
  /// Empty if the job gives none, as it need not for its only data set.
  std::string name;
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
  /// The names of all those, the owner first. A part of the job keeps the clouds that it lacks.
  std::vector<std::string> holders;
  /// The names in `trust`: further clouds that may receive what is made from it.
  std::vector<std::string> trusted;
  /// Its share of each batch, beside the data sets of other streams.
  double weight = 1;

  bool mayEvaluate() const { return !eval.empty() || evalFraction || !prepared.empty(); }
  /// Whether the files hold tensors, which need no tokenizer.
  bool isTensors() const { return !train.empty() && train[0].extension() == ".safetensors"; }
};

struct DataParallel {
  int64_t syncEvery = 1;
  double outerLearningRate = 0;
  double outerMomentum = 0;
  /// Unset for the planner's choice.
  std::optional<int64_t> fragments, delay;
};

struct Training {
  /// What `neb-run --set` can change. With `epochs`, see `settingsFor`.
  RunSettings settings;
  std::optional<double> epochs;
  int64_t batchSize = 0;
  /// Unset for `auto`.
  std::optional<int64_t> microBatches;
  /// What each model starts from.
  Optimizer optimizer;
  Precision precision = Precision::Fp32;
  bool dropout = true;
  bool shuffle = true;
  uint64_t seed = 0;
  /// In a part whose clouds take each step together: the rows of them all, and where its own start.
  std::optional<int64_t> wholeBatchSize;
  int64_t firstRow = 0;
  /// Unset for a pipeline.
  std::optional<DataParallel> dataParallel;

  /// The settings, with epochs counted as steps over `rows` training rows.
  RunSettings settingsFor(int64_t rows) const;
};

struct Partition {
  /// The cloud of each segment of the forward pass, or empty for the compiler's choice.
  std::vector<CloudId> route;
  /// Patterns of the first weight of each segment after the first, or empty.
  std::vector<std::string> cuts;
};

/// What is unset is the planner's to choose.
struct Planning {
  Schedule schedule = Schedule::Auto;
  std::optional<int64_t> inFlight;
  std::optional<bool> recompute;
};

struct Cloud {
  std::string name;
  std::string device;
  /// Unset for every core of the machine that runs the cloud.
  std::optional<int64_t> threads;
  /// Empty for a cloud that only dials out.
  std::string address;
  /// Empty if the compiler issues the cloud's key.
  std::string publicKey;
  /// The cloud that keeps copies of this one's checkpoints.
  std::optional<CloudId> mirror;
  /// With data parallelism: the cloud that owns the data, if this one only takes part of its model.
  std::optional<CloudId> site;
  /// How long the others wait for it before they train on. Unset if they never do.
  std::optional<Seconds> awayAfter;
  std::optional<int64_t> memoryBytes;
  bool isMemoryAssumed = false; ///< It is neither stated nor measured, but usual for the device.
  /// Empty for the best that the machine that compiles runs.
  std::string target;
  /// The value of its backend's own key, such as a GPU's `arch`.
  std::string variant;
  int64_t devices = 1;
  int64_t replicas = 1;
  /// A multiple of the nominal speed of such a device.
  std::optional<double> speed;
  /// In a data-parallel part: the bytes that the exchange will take for each byte that trains.
  double exchangeFactor = 0;
};

struct CodecPhase {
  int64_t fromStep = 0;
  Codec forward;
  Codec backward;
};

struct Link {
  CloudId first = 0;
  CloudId second = 0;
  std::optional<Bandwidth> bandwidth;
  std::optional<Seconds> roundTrip;
  Codec forward;
  Codec backward;
  /// In the order of their steps.
  std::vector<CodecPhase> phases;
  /// Whether the run chooses its codecs' bits by the speed that it measures.
  bool adapts = false;
};

struct Job {
  /// Each stands after those that feed it.
  std::vector<Model> models;
  std::vector<Data> dataSets;
  Training train;
  Partition partition;
  Planning plan;
  std::vector<Cloud> clouds;
  std::vector<Link> links;
  /// All clouds run on the machine that compiles, so that the data needs to trust none.
  bool isRehearsal = false;

  std::map<std::string, std::string, std::less<>> locations;
  /// Every key with its default filled in, `locations`, and the `traits` of each cloud's device.
  std::string json;
  /// The same without what may change after compiling: settings, addresses, keys and the like.
  std::string compiledJson;

  /// The last model, which feeds no other, and the first data set.
  const Model &model() const { return models.back(); }
  const Data &data() const { return dataSets.front(); }
  /// Whether it is a job of several models, or a part of one.
  bool isEnsemble() const { return model().member.has_value(); }

  /// What the job says of each device of a cloud.
  DeviceTarget targetOf(const Cloud &cloud) const {
    return {cloud.device, cloud.target, cloud.variant, train.precision, cloud.threads.value_or(0)};
  }

  /// The place to blame for `key`, such as `job.toml:12` for `train.steps`.
  std::string where(std::string_view key) const;
  /// Whether the job file or a `--set` gives `key`.
  bool states(std::string_view key) const { return locations.contains(key); }
  /// On failure the message says `names cloud "x"`, for the caller to add a subject to.
  Result<CloudId> findCloud(std::string_view name) const;
  /// These are null if there is none.
  const Model *findModel(std::string_view name) const;
  const Data *findData(std::string_view name) const;
  /// Whether data-parallel sites go on without each other under the same plan.
  bool sitesMayLeave() const;
  CloudId siteOf(CloudId cloud) const { return clouds[cloud].site.value_or(cloud); }
  bool joinsSites(const Link &link) const {
    return train.dataParallel && siteOf(link.first) != siteOf(link.second);
  }
  const Link *findLink(CloudId first, CloudId second) const;
};

/// `error`, with a place in the job before its message.
inline tl::unexpected<Error> blame(std::string_view place, const Error &error) {
  return tl::unexpected(Error{error.status, fmt::format("{}: {}", place, error.message)});
}

/// Reads and checks a job. `overrides` are the values of `--set`. Opens no model or data file.
Result<Job> readJob(const std::filesystem::path &file, std::span<const std::string> overrides);

} // namespace neb::job
