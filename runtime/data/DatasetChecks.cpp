// All that can be wrong with a data file is found here, before the first step.
#include "runtime/data/Dataset.h"

#include "runtime/format/Layout.h"
#include "support/Elements.h"
#include "support/Sha256.h"
#include "support/TensorNames.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

namespace neb {
namespace {

/// How much is read between two evictions.
constexpr size_t kScanElements = size_t{1} << 16;

struct Range {
  int64_t least = INT64_MIN, most = INT64_MAX;
};

Range rangeOf(DType dtype) {
  if (dtype == DType::Bool || dtype == DType::U8)
    return {0, dtype == DType::Bool ? 1 : 255};
  int unusedBits = 64 - 8 * int(byteWidth(dtype));
  return {INT64_MIN >> unusedBits, INT64_MAX >> unusedBits};
}

Range rangeOf(const proto::Input &input, DType dtype) {
  if (!input.has_limit())
    return rangeOf(dtype);
  return {0, std::min(rangeOf(dtype).most, std::max<int64_t>(input.limit(), 0) - 1)};
}

} // namespace

Result<Dataset> Dataset::open(const std::filesystem::path &folder, const proto::Bundle &bundle,
                              proto::Graph::Kind kind, size_t index) {
  const proto::Data &data = dataSet(bundle, index);
  const proto::Split &split = kind == proto::Graph::TRAIN ? data.train() : data.eval();
  NEB_ASSIGN(SafetensorsFile file, SafetensorsFile::open(folder / split.file()));
  Dataset dataset(std::move(file), bundle, index, split);
  NEB_TRY(dataset.checkContents());
  NEB_TRY(dataset.checkInputs(kind));
  NEB_TRY(dataset.findBuckets(kind));
  NEB_TRY(dataset.checkLengths());
  return dataset;
}

Status Dataset::checkContents() {
  std::error_code ignored;
  checkedVersion = std::filesystem::last_write_time(file.path(), ignored);
  NEB_ASSIGN(std::string digest, sha256OfFile(file.path()));
  if (digest != split->sha256())
    return badInput("{}: is not the file that the job was compiled for (SHA-256 {:.12}, not "
                    "{:.12}); restore it, or compile again and start a new run",
                    file.path().string(), digest, split->sha256());
  return {};
}

Status Dataset::checkInputs(proto::Graph::Kind kind) const {
  std::map<std::string, Range> ranges;
  for (const proto::Graph &graph : bundle->graphs()) {
    for (const proto::Input &input : graph.inputs()) {
      std::optional<std::string> name = nameInFile(graph, input.name());
      if (graph.kind() != kind || !name)
        continue;
      TensorSpec spec = toSpec(graph.values(int(input.value())));
      NEB_TRY(checkType(*name, spec));
      if (isFloat(spec.dtype))
        continue;
      Range own = rangeOf(input, spec.dtype);
      Range &widest = ranges.try_emplace(*name, own).first->second;
      widest = {std::max(widest.least, own.least), std::max(widest.most, own.most)};
    }
  }
  for (const auto &[name, range] : ranges)
    NEB_TRY(checkRange(name, range.least, range.most));
  return {};
}

Status Dataset::checkType(const std::string &name, const TensorSpec &wanted) const {
  const TensorView *tensor = file.find(name);
  if (!tensor)
    return badInput("{}: has no tensor \"{}\", which the model takes", file.path().string(), name);
  const TensorSpec &spec = tensor->spec;
  if (spec.shape.size() != wanted.shape.size() || uint64_t(spec.shape[0]) != split->rows() ||
      (isFloat(spec.dtype) && !isFloat(wanted.dtype)))
    return badInput("{}: tensor \"{}\" is {}, which cannot supply {} rows in batches of {}",
                    file.path().string(), name, describe(spec), split->rows(), describe(wanted));
  return {};
}

Status Dataset::checkRange(const std::string &name, int64_t least, int64_t most) const {
  const TensorView &tensor = *file.find(name);
  size_t width = byteWidth(tensor.spec.dtype), count = tensor.spec.elements();
  std::vector<int64_t> values;
  for (size_t first = 0; first < count; first += kScanElements) {
    values.resize(std::min(kScanElements, count - first));
    convertElements(tensor.spec.dtype, tensor.bytes.subspan(first * width, values.size() * width),
                    DType::I64, std::as_writable_bytes(std::span(values)));
    auto bad = std::ranges::find_if(values, [&, isLabel = name == kLabelsInput](int64_t value) {
      return (value < least || value > most) && !(isLabel && value == kIgnoredLabel);
    });
    if (bad != values.end())
      return badInput("{}: row {} of tensor \"{}\" holds {}, and the model takes {} to {}; was the "
                      "data prepared for another model?",
                      file.path().string(),
                      (first + (bad - values.begin())) / (count / split->rows()), name, *bad, least,
                      most);
    file.evict();
  }
  return {};
}

bool Dataset::holdsWholeRows(const proto::Graph &graph) const {
  return std::ranges::all_of(graph.inputs(), [&](const proto::Input &input) {
    const auto &shape = graph.values(int(input.value())).shape();
    std::optional<std::string> name = nameInFile(graph, input.name());
    return !name || std::equal(shape.begin() + 1, shape.end(),
                               file.find(*name)->spec.shape.begin() + 1, std::greater_equal());
  });
}

Status Dataset::findBuckets(proto::Graph::Kind kind) {
  std::map<std::string, std::string> lengthsByAxis;
  for (const proto::Graph &graph : bundle->graphs())
    for (const auto &[axis, size] : graph.axis_sizes())
      if (std::optional<std::string> name = nameInFile(graph, axis);
          name && file.find("lengths." + *name))
        lengthsByAxis[axis] = "lengths." + *name;
  for (const auto &[axis, tensor] : lengthsByAxis) {
    NEB_TRY(checkType(tensor, {DType::I64, {1}}));
    NEB_TRY(checkRange(tensor, 0, INT32_MAX));
    measures.push_back(file.find(tensor));
    axes.push_back(axis);
  }

  bool fitsAll = true;
  for (int index = 0; index < bundle->graphs_size(); ++index) {
    const proto::Graph &graph = bundle->graphs(index);
    if (graph.kind() != kind || !feeds(graph))
      continue;
    // Without lengths, no part of a row is known to be padding.
    if (axes.empty() && !holdsWholeRows(graph)) {
      fitsAll = false;
      continue;
    }
    Bucket &bucket = buckets.emplace_back(
        Bucket{uint32_t(index), graph.rows(), graph.first_step(), graph.survey()});
    for (const std::string &axis : axes)
      bucket.sizes.push_back(graph.axis_sizes().contains(axis) ? graph.axis_sizes().at(axis)
                                                               : INT64_MAX);
  }
  std::ranges::sort(buckets, {}, [&](const Bucket &bucket) {
    double area = 1;
    for (const auto &[axis, size] : bundle->graphs(int(bucket.graph)).axis_sizes())
      area *= double(size);
    return std::tuple(bucket.rows, area, bucket.graph);
  });
  addBucketLimits();
  if (dataSet(*bundle, dataIndex).has_paired_with() && (!fitsAll || measures.size() > axes.size()))
    return badInput("{}: these rows are paired with others, so only their lengths can choose their "
                    "bucket; set buckets = 1, and give all splits one shape",
                    file.path().string());
  return {};
}

void Dataset::addBucketLimits() {
  std::map<std::string, std::vector<int64_t>> most;
  for (size_t index = 0; index < buckets.size(); ++index) {
    const proto::Graph &graph = bundle->graphs(int(buckets[index].graph));
    for (const proto::Input &input : graph.inputs())
      if (std::optional<std::string> name = nameInFile(graph, input.name());
          name && input.limit() > 0 && !isFloat(file.find(*name)->spec.dtype))
        most.try_emplace(*name, buckets.size(), INT64_MAX).first->second[index] = input.limit() - 1;
  }
  for (const auto &[name, byBucket] : most) {
    if (std::ranges::min(byBucket) == std::ranges::max(byBucket))
      continue;
    measures.push_back(file.find(name));
    for (size_t index = 0; index < buckets.size(); ++index)
      buckets[index].sizes.push_back(byBucket[index]);
  }
}

Status Dataset::checkLengths() const {
  if (buckets.empty())
    return badInput("{}: its rows are wider than any shape that the job was compiled for",
                    file.path().string());
  for (uint64_t row = 0; row < split->rows() && !measures.empty(); ++row) {
    if (std::vector<int64_t> needed = measure(row); !smallestBucket(1, needed))
      return badInput("{}: row {} has length {}, more than the job was compiled for",
                      file.path().string(), row,
                      fmt::join(std::span(needed).first(axes.size()), " by "));
    if (row % kScanElements == 0)
      file.evict();
  }
  return {};
}

} // namespace neb
