#include "runtime/engine/Evaluation.h"

#include "runtime/log/Log.h"
#include "support/Elements.h"
#include "support/Scores.h"
#include "support/TensorNames.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include <algorithm>

namespace neb {
namespace {

/// As scikit-learn defines them, from the output `class_counts`.
void addClassScores(std::span<const double> counts, std::map<std::string, double> &scores) {
  size_t classes = counts.size() / 3;
  std::span wanted = counts.first(classes), said = counts.subspan(classes, classes),
            both = counts.last(classes);
  double f1 = 0, sum = 0, seen = 0;
  for (size_t index = 0; index < classes; ++index) {
    f1 = 2 * both[index] / std::max(wanted[index] + said[index], 1.0);
    sum += f1;
    seen += wanted[index] + said[index] > 0;
  }
  double rows = std::reduce(wanted.begin(), wanted.end());
  auto dot = [](auto first, auto second) {
    return std::inner_product(first.begin(), first.end(), second.begin(), 0.0);
  };
  double spread = std::sqrt((rows * rows - dot(said, said)) * (rows * rows - dot(wanted, wanted)));
  double agreement = std::reduce(both.begin(), both.end()) * rows - dot(wanted, said);
  auto [binary, macro, matthews] = kClassScores;
  if (classes == 2)
    scores.emplace(binary, f1);
  scores.emplace(macro, sum / seen);
  scores.emplace(matthews, spread > 0 ? agreement / spread : 0);
}

} // namespace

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
  if (isSummedOutput(output.name)) {
    std::vector<float> &term =
        terms[output.name][{cloud.bundle.graphs(int(batch.graph)).data(), batch.rows[0].index}];
    term.resize(output.spec->elements());
    std::memcpy(term.data(), output.bytes.data(), output.bytes.size());
  } else if (predictions) {
    giveUpPredictions(writeRows(batch, output));
  }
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
  std::map<std::string_view, std::vector<double>> sums;
  for (const auto &[name, byRow] : terms)
    for (const auto &[row, term] : byRow) {
      std::vector<double> &sum = sums[name];
      sum.resize(term.size());
      std::ranges::transform(sum, term, sum.begin(), std::plus());
    }
  if (!sums.contains(kLossSumOutput))
    return std::nullopt;
  EvalRecord record{.step = step,
                    .targets = sums.contains(kTargetsOutput) ? sums[kTargetsOutput][0] : 0};
  if (record.targets <= 0)
    return record;
  for (const auto &[name, sum] : sums) {
    if (name == kLossSumOutput)
      record.loss = sum[0] / record.targets;
    else if (name == kCorrectOutput)
      record.accuracy = sum[0] / record.targets;
    else if (name == kClassCountsOutput)
      addClassScores(sum, record.others);
    else if (name.starts_with(kScoreSumPrefix))
      record.others.emplace(name.substr(kScoreSumPrefix.size()), sum[0] / record.targets);
  }
  return record;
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
