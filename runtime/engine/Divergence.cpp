#include "runtime/engine/Divergence.h"

#include "support/Elements.h"
#include "support/TensorNames.h"

#include <algorithm>
#include <cmath>

namespace neb {
namespace {

/// In units of the first loss, or of 1 if that is less: how far above it a loss is no longer
/// healthy, and how far it is beyond doubt that the result is no model.
constexpr double kUnhealthyRise = 1, kRuinousRise = 1e6;
/// No model that works has a weight of this size, in the same units. Weights may be as large as the
/// targets, of which only the loss tells, so a cloud that knows no loss has to allow more.
constexpr float kLargestWeight = 1e6, kLargestWeightWithoutLoss = 1e9;

/// A batch with no targets has a loss of 0, which says nothing of the model.
bool isTelling(double loss) { return loss != 0; }

double unitOf(double firstLoss) { return std::max(std::abs(firstLoss), 1.0); }

float weightLimit(const RunFolder &run) {
  float limit = kLargestWeightWithoutLoss;
  run.forEachLoss([&](double loss) {
    if (isTelling(loss))
      limit = kLargestWeight * float(unitOf(loss));
    return !isTelling(loss);
  });
  return limit;
}

bool reaches(DType dtype, std::span<const std::byte> elements, float limit) {
  if (!isFloat(dtype))
    return false;
  std::vector<float> values(elements.size() / byteWidth(dtype));
  convertElements(dtype, elements, DType::F32, std::as_writable_bytes(std::span(values)));
  // Counting vectorizes, which a search does not.
  return std::ranges::count_if(values, [=](float value) { return !(std::abs(value) < limit); }) > 0;
}

} // namespace

void LossWatch::recall(const RunFolder &run) {
  run.forEachLoss(std::bind_front(&LossWatch::note, this));
}

bool LossWatch::note(double loss) {
  if (!firstLoss && isTelling(loss))
    firstLoss = loss;
  return !firstLoss;
}

bool LossWatch::exceeds(std::optional<double> loss, double factor) const {
  return loss && firstLoss && *loss > *firstLoss + factor * unitOf(*firstLoss);
}

bool LossWatch::isHealthy() const { return !exceeds(lastLoss, kUnhealthyRise); }

std::optional<std::string> LossWatch::findFault(const StepRecord &record, bool isLast) {
  // A job of several models has outputs of its own for each.
  auto isSpoilt = [&](std::string_view output, std::optional<double> value) {
    return !std::isfinite(value.value_or(0)) ||
           std::ranges::any_of(record.others, [&](const auto &other) {
             return other.first.starts_with(output) && !std::isfinite(other.second);
           });
  };
  if (isSpoilt(kLossOutput, record.loss))
    return "the loss is not finite";
  if (isSpoilt(kGradientNormOutput, record.gradientNorm))
    return "the gradient's norm is not finite";
  lastLoss = record.totalLoss();
  note(lastLoss.value_or(0));
  if (isLast && exceeds(lastLoss, kRuinousRise))
    return fmt::format("the loss has risen from {:.4g} to {:.4g}", *firstLoss, *lastLoss);
  return std::nullopt;
}

std::optional<std::string> LossWatch::findFault(const EvalRecord &record, bool isLast) const {
  if (!std::isfinite(record.loss.value_or(0)))
    return "the evaluation's loss is not finite";
  if (isLast && exceeds(record.loss, kRuinousRise))
    return fmt::format("the evaluation's loss is {:.4g}, where training began at {:.4g}",
                       *record.loss, *firstLoss);
  return std::nullopt;
}

bool hasOverflowed(const LocalCloud &cloud, const proto::Variable &variable,
                   std::span<const std::byte> elements) {
  DType dtype = toSpec(variable.type()).dtype;
  bool isWeight = variable.kind() == proto::Variable::WEIGHT;
  float limit = isWeight ? kLargestWeight : INFINITY;
  // Nearly all tensors pass here, with no file read.
  if (!reaches(dtype, elements, limit) ||
      (isWeight && !reaches(dtype, elements, weightLimit(cloud.run))))
    return false;
  if (variable.has_source()) {
    Result<FetchedTensor> own = openFetched(cloud.fetchedFolder, variable.source());
    return !own || !reaches(own->view.spec.dtype, own->view.bytes, limit);
  }
  Result<SafetensorsFile> initial = SafetensorsFile::open(cloud.bundleFolder / kBundleWeightsFile);
  const TensorView *tensor = initial ? initial->find(variable.name()) : nullptr;
  return !tensor || !reaches(tensor->spec.dtype, tensor->bytes, limit);
}

} // namespace neb
