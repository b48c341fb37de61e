#include "frontends/job/DataChecks.h"

#include "support/Safetensors.h"

#include <fmt/format.h>

#include <algorithm>

namespace neb::job {
namespace {

using AxisSizes = std::map<std::string, int64_t>;

Result<const TensorSummary *> findTensor(const Split &split, std::string_view name,
                                         std::string_view purpose) {
  if (auto found = split.tensors.find(name); found != split.tensors.end())
    return &found->second;
  std::vector<std::string> names;
  names.reserve(split.tensors.size());
  for (const auto &entry : split.tensors)
    names.push_back(entry.first);
  return badInput("{} has no tensor \"{}\", which {}; it has {}", split.origin, name, purpose,
                  fmt::join(names, ", "));
}

std::string describeShape(const ModelInput &input) {
  std::vector<std::string> axes{"rows"};
  for (const ModelInput::Axis &axis : std::span(input.shape).subspan(1))
    axes.push_back(axis.size ? std::to_string(*axis.size) : axis.symbol);
  return fmt::format("[{}]", fmt::join(axes, ", "));
}

/// Adds the sizes that the tensor gives to the input's symbolic axes.
Status checkInput(const ModelInput &input, const Split &split, AxisSizes &sizes) {
  NEB_ASSIGN(const TensorSummary *tensor, findTensor(split, input.name, "the model takes"));
  const TensorSpec &spec = tensor->spec;
  auto mismatch = [&](const std::string &wanted) {
    return badInput("{}: tensor \"{}\" is {}, but the model takes {}", split.origin, input.name,
                    describe(spec), wanted);
  };
  if (isFloat(spec.dtype) != isFloat(input.dtype))
    return mismatch(isFloat(input.dtype) ? "floats" : "integers");
  if (spec.shape.size() != input.shape.size())
    return mismatch(describeShape(input));
  for (size_t index = 1; index < spec.shape.size(); ++index) {
    const ModelInput::Axis &axis = input.shape[index];
    if (axis.size && *axis.size != spec.shape[index])
      return mismatch(describeShape(input));
    if (axis.size)
      continue;
    if (axis.symbol == input.shape[0].symbol)
      return badInput("the model's input \"{}\" is {}, so its rows are not independent and cannot "
                      "be cut into micro-batches; export it with a name for each axis",
                      input.name, describeShape(input));
    int64_t size = sizes.try_emplace(axis.symbol, spec.shape[index]).first->second;
    if (size != spec.shape[index])
      return mismatch(fmt::format("{}, and another tensor makes {} {}", describeShape(input),
                                  axis.symbol, size));
  }
  return {};
}

/// The size that the split's tensors are padded to along each symbolic axis.
Result<AxisSizes> measureAxes(std::span<const ModelInput> inputs, const Split &split) {
  AxisSizes sizes;
  for (const ModelInput &input : inputs)
    NEB_TRY(checkInput(input, split, sizes));
  for (const auto &[axis, lengths] : split.lengths)
    if (sizes.contains(axis) && lengths.rbegin()->first > sizes[axis])
      return badInput("{}: \"{}{}\" gives a row the length {}, but the tensors hold only {}",
                      split.origin, kLengthsPrefix, axis, lengths.rbegin()->first, sizes[axis]);
  return sizes;
}

/// Whether labels stored with `size` along an axis can fill `wanted` there.
bool canFill(int64_t size, int64_t wanted, const AxisSizes &stored, const Bucket &bucket) {
  return size == wanted || std::ranges::any_of(bucket.axes, [&](const auto &axis) {
           return axis.second == wanted && stored.at(axis.first) == size;
         });
}

/// The shape in which to take labels that are stored as `shape`, if they fit `target`.
std::optional<std::vector<int64_t>> matchLabels(std::vector<int64_t> shape,
                                                std::span<const int64_t> target,
                                                const AxisSizes &stored, const Bucket &bucket) {
  shape[0] = bucket.rows;
  size_t axis = 1;
  size_t next = 1;
  while (axis < shape.size() || next < target.size()) {
    bool inBoth = axis < shape.size() && next < target.size();
    if (inBoth && canFill(shape[axis], target[next], stored, bucket))
      shape[axis++] = target[next++];
    else if (axis < shape.size() && shape[axis] == 1)
      ++axis;
    else if (next < target.size() && target[next] == 1)
      ++next;
    else
      return std::nullopt;
  }
  return shape;
}

Status checkLabelKind(const Split &split, const TensorSummary &labels, Loss loss) {
  bool wantsFloats = loss == Loss::MeanSquaredError;
  if (isFloat(labels.spec.dtype) != wantsFloats)
    return badInput("{}: tensor \"labels\" is {}, but {}", split.origin, describe(labels.spec),
                    wantsFloats ? "mse takes floats" : "cross-entropy takes integer classes");
  if (!wantsFloats && !labels.max)
    return badInput(
        "{}: every label is {}, which is ignored, so there is nothing to learn or score",
        split.origin, kIgnoredLabel);
  return {};
}

} // namespace

Status checkShapes(std::span<const ModelInput> inputs, const Manifest &data) {
  if (inputs.empty())
    return badInput("the model has no inputs");
  for (const ModelInput &input : inputs)
    if (input.shape.empty())
      return badInput("the model's input \"{}\" is a scalar, but each input needs a first axis "
                      "for the rows; export the model with that value fixed",
                      input.name);
  for (const Split *split : data.splits())
    NEB_TRY(measureAxes(inputs, *split));
  return {};
}

Result<std::vector<int64_t>> fitLabels(std::span<const ModelInput> inputs, const Manifest &data,
                                       std::string_view name, Loss loss, const Bucket &bucket,
                                       std::span<const int64_t> target) {
  std::optional<std::vector<int64_t>> agreed;
  for (const Split *split : data.splits()) {
    NEB_ASSIGN(const TensorSummary *labels, findTensor(*split, name, "the loss needs"));
    NEB_TRY(checkLabelKind(*split, *labels, loss));
    NEB_ASSIGN(AxisSizes stored, measureAxes(inputs, *split));
    auto shape = matchLabels(labels->spec.shape, target, stored, bucket);
    if (!shape || *shape != agreed.value_or(*shape)) {
      std::span<const int64_t> wanted = agreed ? std::span<const int64_t>(*agreed) : target;
      return badInput("{}: tensor \"labels\" is {}, but the model's first output needs labels of "
                      "shape [rows{}{}]",
                      split->origin, describe(labels->spec), wanted.size() > 1 ? ", " : "",
                      fmt::join(wanted.subspan(1), ", "));
    }
    agreed = shape;
  }
  return *agreed;
}

Status checkLimit(const Manifest &data, std::string_view name, int64_t limit) {
  for (const Split *split : data.splits()) {
    auto found = split->tensors.find(name);
    if (found == split->tensors.end())
      continue;
    int64_t min = found->second.min.value_or(0);
    int64_t max = found->second.max.value_or(0);
    if (min >= 0 && max < limit)
      continue;
    if (name.substr(name.rfind('/') + 1) == kLabelsInput)
      return badInput("{}: tensor \"labels\" holds {}, but the model has {} classes, so a label is "
                      "from 0 to {}, or {} to be ignored",
                      split->origin, min < 0 ? min : max, limit, limit - 1, kIgnoredLabel);
    return badInput("{}: tensor \"{}\" holds {}, but the model looks it up in a table with entries "
                    "0 to {}; was the data made for another model or tokenizer?",
                    split->origin, name, min < 0 ? min : max, limit - 1);
  }
  return {};
}

} // namespace neb::job
