#include "frontends/job/Batching.h"

#include "support/Random.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

namespace neb::job {
namespace {

/// Beyond these, a micro-batch on one processor runs no faster for each token and only takes more
/// memory.
constexpr double kMostMeanTokens = 512;
constexpr double kMostPeakTokens = 2048;
/// More micro-batches than this fill no pipeline better.
constexpr int64_t kMostMicroBatches = 256;
/// Each number of rows to try is at least this many times the one before.
constexpr double kLeastRowsRatio = 1.1;

/// Each bucket costs compile time, so `auto` takes few and only those that pay.
constexpr size_t kAutoBucketCount = 9;
constexpr double kAutoLeastGain = 0.015;
constexpr int64_t kLengthMultiple = 4;
constexpr int64_t kMostCandidateLengths = 256;
constexpr int64_t kSampledRows = 1 << 14;

int64_t divideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// A symbolic axis, other than the rows', with the lengths that the data has along it.
struct DataAxis {
  std::string symbol;
  /// Batches of training rows' lengths, each sorted longest first as the runtime sorts it.
  std::vector<std::vector<int64_t>> batches;
  /// The longest row of each split that may be cut.
  int64_t longest = 0;
  /// The length of each split that may not.
  std::map<const Split *, int64_t> exact;
  bool varies = false;

  /// How often the longest row of a micro-batch has each length.
  Histogram needs(int64_t rows) const {
    Histogram counts;
    for (const std::vector<int64_t> &batch : batches)
      for (size_t first = 0; first < batch.size(); first += rows)
        ++counts[batch[first]];
    return counts;
  }
};

/// Draws from a fixed stream, so that every compilation of a job makes the same choice.
std::vector<std::vector<int64_t>> sampleBatches(const Histogram &lengths, int64_t batchSize) {
  std::map<int64_t, int64_t> lengthBelowRank;
  int64_t rows = 0;
  for (auto [length, count] : lengths)
    lengthBelowRank.emplace(rows += count, std::max<int64_t>(length, 1));
  std::vector<std::vector<int64_t>> batches(divideUp(kSampledRows, batchSize));
  uint32_t counter = 0;
  for (std::vector<int64_t> &batch : batches) {
    for (int64_t row = 0; row < batchSize; ++row)
      batch.push_back(lengthBelowRank.upper_bound(deriveKey(0, counter++) % rows)->second);
    std::ranges::sort(batch, std::greater());
  }
  return batches;
}

DataAxis describeAxis(const ModelInput &input, size_t index, const Manifest &data,
                      int64_t batchSize) {
  DataAxis axis{.symbol = input.shape[index].symbol};
  for (const Split *split : data.splits()) {
    int64_t size = split->tensors.at(input.name).spec.shape[index];
    auto lengths = split->lengths.find(axis.symbol);
    bool varies = lengths != split->lengths.end();
    if (varies)
      axis.longest = std::max({axis.longest, lengths->second.rbegin()->first, int64_t{1}});
    else
      axis.exact[split] = size;
    if (split == &data.train) {
      axis.varies = varies;
      axis.batches = sampleBatches(varies ? lengths->second : Histogram{{size, 1}}, batchSize);
    }
  }
  return axis;
}

std::vector<DataAxis> describeAxes(std::span<const ModelInput> inputs, const Manifest &data,
                                   int64_t batchSize) {
  std::set<std::string> seen;
  for (const ModelInput &input : inputs)
    seen.insert(input.shape[0].symbol);
  std::vector<DataAxis> axes;
  for (const ModelInput &input : inputs)
    for (size_t index = 1; index < input.shape.size(); ++index)
      if (!input.shape[index].size && seen.insert(input.shape[index].symbol).second)
        axes.push_back(describeAxis(input, index, data, batchSize));
  return axes;
}

double meanOf(const Histogram &histogram) {
  double sum = 0;
  double count = 0;
  for (auto [length, times] : histogram) {
    sum += static_cast<double>(length) * times;
    count += times;
  }
  return sum / count;
}

/// The tokens in a row of the longest input: its second axis, unless that holds its features.
struct RowTokens {
  double mean = 1;
  double peak = 1;
};

RowTokens countTokens(std::span<const ModelInput> inputs, std::span<const DataAxis> axes,
                      int64_t rows) {
  RowTokens tokens;
  for (const ModelInput &input : inputs) {
    if (input.shape.size() < (isFloat(input.dtype) ? 3 : 2))
      continue;
    auto axis = std::ranges::find(axes, input.shape[1].symbol, &DataAxis::symbol);
    Histogram needs =
        axis == axes.end() ? Histogram{{input.shape[1].size.value_or(1), 1}} : axis->needs(rows);
    tokens.mean = std::max(tokens.mean, meanOf(needs));
    tokens.peak = std::max<double>(tokens.peak, needs.rbegin()->first);
  }
  return tokens;
}

/// Those that waste fewest rows for their number of micro-batches, up to a size worth having.
std::vector<int64_t> rowsWorthTrying(const Job &job, std::span<const ModelInput> inputs,
                                     std::span<const DataAxis> axes, int64_t batchSize,
                                     double modelFactor) {
  double factor = HUGE_VAL;
  for (const Cloud &cloud : job.clouds)
    factor = std::min(factor, traitsOf(job.targetOf(cloud)).microBatchFactor);
  factor = std::max(factor, modelFactor);
  int64_t replicas = std::ranges::max(job.clouds, {}, &Cloud::replicas).replicas;
  std::vector<int64_t> found{1};
  for (int64_t rows = 2; rows <= divideUp(batchSize, replicas); ++rows) {
    if (rows != divideUp(batchSize, divideUp(batchSize, rows)) ||
        (rows < kLeastRowsRatio * found.back() && batchSize % rows != 0))
      continue;
    RowTokens tokens = countTokens(inputs, axes, rows);
    if (rows * tokens.mean > factor * kMostMeanTokens ||
        rows * tokens.peak > factor * kMostPeakTokens)
      break;
    found.push_back(rows);
  }
  std::erase_if(found, [&, most = found.back()](int64_t rows) {
    return rows < most && divideUp(batchSize, rows) > kMostMicroBatches;
  });
  return found;
}

std::optional<int64_t> fixedRows(std::span<const ModelInput> inputs) {
  for (const ModelInput &input : inputs)
    if (input.shape[0].size)
      return input.shape[0].size;
  return std::nullopt;
}

/// Where filler rows would count, each short micro-batch that can occur gets a bucket of its own.
std::set<int64_t> rowCounts(const Job &job, const Manifest &data, const Batching &batching) {
  int64_t rows = batching.rows;
  std::set<int64_t> counts{rows};
  if (!job.model().needsExactRows() && batching.whyWhole.empty())
    return counts;
  for (const Split *split : data.splits()) {
    counts.insert(std::min(job.train.batchSize, split->rows) % rows);
    counts.insert(split->rows % job.train.batchSize % rows);
  }
  counts.erase(0);
  return counts;
}

Result<std::set<int64_t>> axisLengths(const Job &job, const DataAxis &axis, const Histogram &needs,
                                      size_t varyingAxes) {
  std::set<int64_t> lengths;
  for (auto [split, length] : axis.exact)
    lengths.insert(length);
  if (axis.longest == 0)
    return lengths;
  lengths.insert(axis.longest);
  if (!axis.varies)
    return lengths;
  if (const std::vector<int64_t> &given = job.data().bucketLengths; !given.empty()) {
    int64_t largest = std::ranges::max(given);
    if (largest < axis.longest)
      return badInput("{}: the largest of data.buckets is {}, but a row has length {} along "
                      "\"{}\"; add a bucket that holds it",
                      job.where("data.buckets"), largest, axis.longest, axis.symbol);
    std::ranges::copy_if(given, std::inserter(lengths, lengths.end()),
                         [&](int64_t length) { return length < axis.longest; });
    return lengths;
  }
  // Every combination of lengths is a bucket, so the axes share the count as factors.
  double total = job.data().bucketCount.value_or(kAutoBucketCount);
  auto count = static_cast<size_t>(std::pow(total + 0.5, 1.0 / varyingAxes));
  for (int64_t length :
       chooseLengths(needs, axis.longest, count, job.data().bucketCount ? 0 : kAutoLeastGain))
    lengths.insert(length);
  return lengths;
}

/// Replaces each bucket by one for each of `lengths` along the axis `symbol`.
std::vector<Bucket> multiplyBuckets(const std::vector<Bucket> &buckets, const std::string &symbol,
                                    const std::set<int64_t> &lengths, const Histogram &needs) {
  Histogram uses;
  double total = 0;
  for (auto [need, count] : needs) {
    uses[*lengths.lower_bound(need)] += count;
    total += count;
  }
  std::vector<Bucket> product;
  for (const Bucket &bucket : buckets) {
    for (int64_t length : lengths) {
      Bucket &added = product.emplace_back(bucket);
      added.axes[symbol] = length;
      added.share *= uses[length] / total;
    }
  }
  return product;
}

/// A bucket that pairs one split's fixed length with another's would never run, and the model may
/// not even take it.
bool servesASplit(const Bucket &bucket, std::span<const DataAxis> axes, const Manifest &data) {
  return std::ranges::any_of(data.splits(), [&](const Split *split) {
    return std::ranges::all_of(axes, [&](const DataAxis &axis) {
      return !axis.exact.contains(split) || axis.exact.at(split) == bucket.axes.at(axis.symbol);
    });
  });
}

Result<std::vector<int64_t>> listRows(const Job &job, std::span<const ModelInput> inputs,
                                      std::span<const DataAxis> axes, int64_t batchSize,
                                      double modelFactor) {
  std::optional<int64_t> fixed = fixedRows(inputs);
  std::optional<int64_t> asked = job.train.microBatches;
  if (fixed && asked && *asked != divideUp(job.train.batchSize, *fixed))
    return badInput("{}: the model takes exactly {} rows at a time, so a batch of {} is {} "
                    "micro-batches, not {}; remove train.micro_batches, or export the model with "
                    "a dynamic batch axis",
                    job.where("train.micro_batches"), *fixed, job.train.batchSize,
                    divideUp(job.train.batchSize, *fixed), *asked);
  if (fixed || asked)
    return std::vector{fixed ? *fixed : divideUp(batchSize, *asked)};
  return rowsWorthTrying(job, inputs, axes, batchSize, modelFactor);
}

Result<Batching> addBuckets(Batching batching, const Job &job, std::span<const ModelInput> inputs,
                            std::span<const DataAxis> axes, const Manifest &data) {
  size_t varyingAxes = std::ranges::count(axes, true, &DataAxis::varies);
  std::set<int64_t> counts = rowCounts(job, data, batching);
  if (counts.size() > 1 && fixedRows(inputs))
    return badInput("{}: the loss takes in exactly {} rows, but one "
                    "micro-batch would have only {}; make batch_size and each split's rows "
                    "multiples of {}, or export the model with a dynamic batch axis",
                    job.where(job.model().keyOf("loss")), batching.rows, *counts.begin(),
                    batching.rows);

  for (int64_t rows : counts)
    batching.buckets.push_back({.rows = rows, .share = rows == batching.rows ? 1.0 : 0.0});
  for (const DataAxis &axis : axes) {
    Histogram needs = axis.needs(batching.rows);
    NEB_ASSIGN(std::set<int64_t> lengths, axisLengths(job, axis, needs, varyingAxes));
    batching.buckets = multiplyBuckets(batching.buckets, axis.symbol, lengths, needs);
  }
  std::erase_if(batching.buckets,
                [&](const Bucket &bucket) { return !servesASplit(bucket, axes, data); });
  return batching;
}

} // namespace

double estimateFill(const Batching &batching, const Manifest &data) {
  if (data.train.lengths.size() != 1)
    return 1;
  const auto &[axis, lengths] = *data.train.lengths.begin();
  double room = 0;
  for (const Bucket &bucket : batching.buckets)
    if (bucket.axes.contains(axis))
      room += bucket.share * static_cast<double>(bucket.axes.at(axis));
  return room > 0 ? std::min(1.0, meanOf(lengths) / room) : 1;
}

std::vector<int64_t> chooseLengths(const Histogram &needs, int64_t longest, size_t count,
                                   double leastGain) {
  int64_t step = kLengthMultiple * divideUp(longest, kLengthMultiple * kMostCandidateLengths);
  Histogram rounded{{0, 0}, {longest, 0}};
  for (auto [need, times] : needs)
    rounded[std::min(longest, step * divideUp(need, step))] += times;
  std::vector<int64_t> lengths;
  std::vector<double> covered;
  for (auto [length, times] : rounded) {
    lengths.push_back(length);
    covered.push_back((covered.empty() ? 0 : covered.back()) + times);
  }

  // best[i] is the cheapest choice so far whose largest length is lengths[i]. Each round allows
  // one more length.
  struct Choice {
    double tokens = 0;
    std::vector<int64_t> lengths;
  };
  std::vector<Choice> best;
  best.reserve(lengths.size());
  for (size_t i = 0; i < lengths.size(); ++i)
    best.push_back({lengths[i] * covered[i], {lengths[i]}});
  for (size_t used = 1; used < count; ++used) {
    std::vector<Choice> next = best;
    for (size_t i = 2; i < lengths.size(); ++i) {
      for (size_t below = 1; below < i; ++below) {
        double tokens = best[below].tokens + lengths[i] * (covered[i] - covered[below]);
        if (tokens < next[i].tokens) {
          next[i] = {tokens, best[below].lengths};
          next[i].lengths.push_back(lengths[i]);
        }
      }
    }
    if (next.back().tokens >= (1 - leastGain) * best.back().tokens)
      break;
    best = std::move(next);
  }
  return best.back().lengths;
}

Result<std::vector<Batching>> listBatchings(const Job &job, std::span<const ModelInput> inputs,
                                            const Manifest &data, double modelFactor) {
  int64_t batchSize = std::min(job.train.batchSize, data.train.rows);
  std::vector<DataAxis> axes = describeAxes(inputs, data, batchSize);
  if (std::ranges::none_of(axes, &DataAxis::varies) && !job.data().bucketLengths.empty())
    return badInput(
        "{}: data.buckets lists lengths, but the rows cannot be cut to them; that "
        "takes a symbolic axis in the model and a tensor \"lengths.<axis>\" in the data",
        job.where("data.buckets"));

  NEB_ASSIGN(std::vector<int64_t> rowChoices, listRows(job, inputs, axes, batchSize, modelFactor));
  std::vector<Batching> batchings;
  for (int64_t rows : rowChoices) {
    NEB_ASSIGN(batchings.emplace_back(),
               addBuckets({rows, divideUp(batchSize, rows)}, job, inputs, axes, data));
  }
  return batchings;
}

Result<Batching> keepBatchWhole(const Job &job, std::span<const ModelInput> inputs,
                                const Manifest &data, std::string why) {
  int64_t batchSize = std::min(job.train.batchSize, data.train.rows);
  if (int64_t fixed = fixedRows(inputs).value_or(batchSize); fixed != batchSize)
    return badInput("{}: {}, so it needs each batch whole, but it takes exactly {} rows; set "
                    "train.batch_size = {}, or export the model with a dynamic batch axis",
                    job.where("train.batch_size"), why, fixed, fixed);
  if (int64_t asked = job.train.microBatches.value_or(1); asked > 1 && batchSize > 1)
    return badInput("{}: {}, so {} micro-batches would give another loss than the whole batch; "
                    "remove train.micro_batches",
                    job.where("train.micro_batches"), why, asked);
  return addBuckets({batchSize, 1, {}, std::move(why)}, job, inputs,
                    describeAxes(inputs, data, batchSize), data);
}

} // namespace neb::job
