// Chooses the static shapes that a job is compiled for: micro-batch rows and length buckets.
#pragma once

#include "frontends/job/Job.h"
#include "frontends/job/Manifest.h"

namespace neb::job {

/// A graph input as the model declares it. The first axis counts rows.
struct ModelInput {
  struct Axis {
    /// Unset for a symbolic axis.
    std::optional<int64_t> size;
    std::string symbol;
  };
  std::string name;
  DType dtype = DType::F32;
  std::vector<Axis> shape;
};

struct Bucket {
  int64_t rows = 0;
  /// The size of each symbolic axis that does not count rows.
  std::map<std::string, int64_t> axes;
  /// The part of all training micro-batches that is expected to run in this bucket.
  double share = 0;
};

struct Batching {
  /// The most rows in a micro-batch.
  int64_t rows = 0;
  /// The number of micro-batches in a full batch.
  int64_t microBatches = 0;
  /// By rows, then by lengths, so the last is the largest.
  std::vector<Bucket> buckets;
  /// Why the model must see each batch whole, or empty if it need not.
  std::string whyWhole;
};

/// The ways to cut a batch that the job leaves open, by rising rows; at least one. The data has
/// passed `checkShapes` for these inputs. `modelFactor` is `ModelSource::microBatchFactor`.
Result<std::vector<Batching>> listBatchings(const Job &job, std::span<const ModelInput> inputs,
                                            const Manifest &data, double modelFactor = 1);

/// One micro-batch with exactly a batch's rows, or an error if the job or the model rules that out.
Result<Batching> keepBatchWhole(const Job &job, std::span<const ModelInput> inputs,
                                const Manifest &data, std::string why);

/// The part of the buckets' tokens that training's rows fill, if they vary along just one axis.
double estimateFill(const Batching &batching, const Manifest &data);

/// At most `count` lengths, the last of them `longest`, that pad the lengths in `needs` least.
/// A length is added only if it saves `leastGain` of the total.
std::vector<int64_t> chooseLengths(const Histogram &needs, int64_t longest, size_t count,
                                   double leastGain);

} // namespace neb::job
