#include "runtime/data/Dataset.h"

#include "runtime/format/Layout.h"
#include "support/Elements.h"
#include "support/Random.h"
#include "support/TensorNames.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace neb {
namespace {

std::span<const std::byte> rowOf(const TensorView &tensor, uint64_t row) {
  size_t bytes = tensor.bytes.size() / tensor.spec.shape[0];
  return tensor.bytes.subspan(row * bytes, bytes);
}

void fillWithPadding(std::string_view name, DType dtype, std::span<std::byte> target) {
  int64_t padding = name == kLabelsInput && !isFloat(dtype) ? kIgnoredLabel : 0;
  if (padding == 0) {
    std::ranges::fill(target, std::byte{0});
    return;
  }
  for (size_t offset = 0; offset < target.size(); offset += byteWidth(dtype))
    std::memcpy(&target[offset], &padding, byteWidth(dtype));
}

} // namespace

bool Dataset::feeds(const proto::Graph &graph) const {
  const proto::Data &data = dataSet(*bundle, dataIndex);
  return graph.data() == (data.has_paired_with() ? data.paired_with() : dataIndex);
}

std::optional<std::string> Dataset::nameInFile(const proto::Graph &graph,
                                               const std::string &name) const {
  DataName resolved = resolveDataName(*bundle, graph, name);
  if (resolved.data != dataIndex || isBatchInput(name) || name.starts_with(kCodecStepPrefix))
    return std::nullopt;
  return resolved.name;
}

RowLengths Dataset::lengthsOf(std::span<const uint64_t> rows) const {
  RowLengths lengths;
  for (uint64_t row : rows) {
    std::vector<int64_t> measured = measure(row);
    for (size_t axis = 0; axis < axes.size(); ++axis)
      lengths[axes[axis]].push_back(measured[axis]);
  }
  return lengths;
}

uint32_t Dataset::keyOf(uint64_t row, size_t position, int64_t step) const {
  const proto::Data &data = dataSet(*bundle, dataIndex);
  // Evaluations compare only if a row draws the same masks in each, whatever the step or the seed.
  return split == &data.train() ? rowKey(data.seed(), step, position)
                                : rowKey(/*seed=*/0, /*step=*/0, row);
}

std::vector<int64_t> Dataset::measure(uint64_t row) const {
  std::vector<int64_t> largest, values;
  for (const TensorView *tensor : measures) {
    std::span bytes = rowOf(*tensor, row);
    values.assign(bytes.size() / byteWidth(tensor->spec.dtype) + 1, 0);
    convertElements(tensor->spec.dtype, bytes, DType::I64,
                    std::as_writable_bytes(std::span(values)));
    largest.push_back(std::ranges::max(values));
  }
  return largest;
}

const Dataset::Bucket *Dataset::smallestBucket(size_t rows, std::span<const int64_t> needed,
                                               int64_t step, const RowLengths &paired,
                                               proto::Survey survey) const {
  auto fitsPaired = [&](const Bucket &bucket) {
    const auto &sizes = bundle->graphs(int(bucket.graph)).axis_sizes();
    return std::ranges::equal(needed.subspan(measures.size()), paired,
                              [&](int64_t length, const auto &axis) {
                                auto size = sizes.find(axis.first);
                                return size == sizes.end() || length <= size->second;
                              });
  };
  int64_t phase = 0;
  for (const Bucket &bucket : buckets)
    if (bucket.survey == survey && bucket.firstStep <= step)
      phase = std::max(phase, bucket.firstStep);
  auto found = std::ranges::find_if(buckets, [&](const Bucket &bucket) {
    return bucket.survey == survey && bucket.firstStep == phase && rows <= bucket.rows &&
           std::ranges::equal(needed.first(measures.size()), bucket.sizes, std::less_equal()) &&
           fitsPaired(bucket);
  });
  return found == buckets.end() ? nullptr : &*found;
}

Result<std::vector<MicroBatch>> Dataset::cut(std::span<const uint64_t> rows, int64_t step,
                                             const RowLengths &paired, proto::Survey survey) const {
  struct Measured {
    MicroBatch::Row row;
    std::vector<int64_t> needs;
    int64_t totalLength = 0;
  };
  std::vector<Measured> sorted;
  sorted.reserve(rows.size());
  for (uint64_t row : rows) {
    Measured entry{{row, keyOf(row, sorted.size(), step), int32_t(sorted.size())}, measure(row)};
    entry.totalLength = std::reduce(entry.needs.begin(), entry.needs.begin() + std::ssize(axes));
    for (const auto &[axis, lengths] : paired)
      entry.totalLength += entry.needs.emplace_back(lengths[sorted.size()]);
    sorted.push_back(std::move(entry));
  }
  std::ranges::sort(sorted, {}, [](const Measured &entry) {
    return std::pair(-entry.totalLength, entry.row.index);
  });

  std::vector<MicroBatch> batches;
  for (std::span rest(sorted); !rest.empty();) {
    MicroBatch &batch = batches.emplace_back();
    std::vector<int64_t> longest(measures.size() + paired.size());
    for (; !rest.empty(); rest = rest.subspan(1)) {
      std::ranges::transform(longest, rest[0].needs, longest.begin(), std::ranges::max);
      const Bucket *bucket = smallestBucket(batch.rows.size() + 1, longest, step, paired, survey);
      if (!bucket)
        break;
      batch.graph = bucket->graph;
      batch.rows.push_back(rest[0].row);
    }
    if (batch.rows.empty())
      return badInput("{}: row {} changed while the run was reading it", file.path().string(),
                      rest[0].row.index);
  }
  return batches;
}

void Dataset::load(const MicroBatch &batch, std::string_view name, const TensorSpec &spec,
                   std::span<std::byte> target) const {
  size_t rowBytes = target.size() / spec.shape[0];
  const TensorView *tensor = file.find(name);
  fillWithPadding(name, spec.dtype, target);
  for (size_t i = 0; i < size_t(spec.shape[0]); ++i) {
    // A filler copies a real row, since a row of padding alone might compute a NaN.
    bool isReal = i < batch.rows.size();
    const MicroBatch::Row &row = batch.rows[isReal ? i : 0];
    std::span<std::byte> place = target.subspan(i * rowBytes, rowBytes);
    float weight = isReal ? 1 : 0;
    int32_t index = !isReal ? -1 : name == kRowPlacesInput ? row.place : int32_t(row.index);
    if (name == kRowWeightsInput)
      std::memcpy(place.data(), &weight, sizeof weight);
    else if (name == kRowKeysInput)
      std::memcpy(place.data(), &row.key, sizeof row.key);
    else if (isBatchInput(name))
      std::memcpy(place.data(), &index, sizeof index);
    else
      copyOverlap(rowSpec(tensor->spec), rowOf(*tensor, row.index), rowSpec(spec), place);
  }
}

Status Dataset::refresh() {
  file.evict();
  // A file that was deleted cannot change any more, and its mapping stays good.
  std::error_code gone;
  auto version = std::filesystem::last_write_time(file.path(), gone);
  if (gone || version == checkedVersion)
    return {};
  return checkContents();
}

} // namespace neb
