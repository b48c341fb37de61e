#include "runtime/engine/Evaluation.h"

#include "runtime/log/Log.h"
#include "support/Elements.h"
#include "support/TensorNames.h"

#include <algorithm>

namespace neb {

Evaluation::Evaluation(const LocalCloud &cloud, const Broadcaster &notices, int64_t step)
    : cloud(cloud), step(step) {
  for (const proto::Graph &graph : cloud.bundle.graphs()) {
    if (!notices.reaches(dataSet(cloud.bundle, graph.data()).owner()))
      continue;
    for (const proto::Output &output : graph.outputs()) {
      if (graph.kind() != proto::Graph::EVAL || isSummedOutput(output.name()) ||
          isIndexCheck(output.name()))
        continue;
      TensorSpec spec = toSpec(graph.values(int(output.value())));
      spec.shape[0] = int64_t(dataSet(cloud.bundle, graph.data()).eval().rows());
      auto known = std::ranges::find(perRow, output.name(), &NamedSpec::name);
      if (known == perRow.end())
        perRow.push_back({output.name(), std::move(spec)});
      else
        std::ranges::transform(known->spec.shape, spec.shape, known->spec.shape.begin(),
                               std::ranges::max);
    }
  }
  if (!perRow.empty())
    giveUpPredictions(openPredictions());
}

Status Evaluation::openPredictions() {
  std::filesystem::path path = cloud.run.predictionsPath(step);
  NEB_TRY(createFolder(path.parent_path()));
  NEB_ASSIGN(SafetensorsWriter writer, SafetensorsWriter::create(path, perRow));
  predictions.emplace(std::move(writer));
  return {};
}

void Evaluation::giveUpPredictions(const Status &status) {
  if (status)
    return;
  logWarning("the predictions of step {} are not kept: {}", step, status.error().message);
  predictions.reset();
}

void Evaluation::add(const MicroBatch &batch, const OutputTensor &output) {
  if (isSummedOutput(output.name))
    terms[output.name][{cloud.bundle.graphs(int(batch.graph)).data(), batch.rows[0].index}] =
        output.scalar();
  else if (predictions)
    giveUpPredictions(writeRows(batch, output));
}

Status Evaluation::writeRows(const MicroBatch &batch, const OutputTensor &output) {
  auto tensor = std::ranges::find(perRow, output.name, &NamedSpec::name);
  TensorSpec from = rowSpec(*output.spec), to = rowSpec(tensor->spec);
  std::vector<std::byte> padded(to.bytes());
  for (size_t i = 0; i < batch.rows.size(); ++i) {
    copyOverlap(from, asBytes(output.bytes).subspan(i * from.bytes(), from.bytes()), to, padded);
    NEB_TRY(
        predictions->writeAt(tensor - perRow.begin(), batch.rows[i].index * padded.size(), padded));
  }
  return {};
}

std::optional<EvalRecord> Evaluation::result() const {
  std::map<std::string_view, double> sums;
  for (const auto &[name, byRow] : terms)
    for (auto [row, term] : byRow)
      sums[name] += term;
  if (!sums.contains(kLossSumOutput))
    return std::nullopt;
  auto mean = [&](std::string_view name) -> std::optional<double> {
    if (!sums.contains(name) || sums[kTargetsOutput] <= 0)
      return std::nullopt;
    return sums[name] / sums[kTargetsOutput];
  };
  return EvalRecord{step, mean(kLossSumOutput), mean(kCorrectOutput)};
}

void Evaluation::finish() {
  if (predictions)
    giveUpPredictions(predictions->commit());
  std::optional<EvalRecord> record = result();
  if (record)
    cloud.run.record(*record);
  if (record && record->loss)
    logInfo("step {}: evaluation loss {:.4f}{}", step, *record->loss,
            record->accuracy ? fmt::format(", accuracy {:.4f}", *record->accuracy) : "");
}

} // namespace neb
