// Gathers the outputs of one pass over the evaluation data.
#pragma once

#include "runtime/engine/Broadcaster.h"
#include "runtime/engine/StageRun.h"

#include <map>
#include <optional>

namespace neb {

class Evaluation {
public:
  Evaluation(const LocalCloud &cloud, const Broadcaster &notices, int64_t step);

  void add(const MicroBatch &batch, const OutputTensor &output);

  /// Once all rows are in: the line of eval.jsonl, if this cloud knows it.
  std::optional<EvalRecord> result() const;
  /// Writes the predictions, and then the line of eval.jsonl, if this cloud knows them.
  void finish();
  bool hasLostPredictions() const { return !perRow.empty() && !predictions; }

private:
  Status openPredictions();
  Status writeRows(const MicroBatch &batch, const OutputTensor &output);
  void giveUpPredictions(const Status &status);

  const LocalCloud &cloud;
  int64_t step;
  /// The terms of each sum, by their micro-batch's data set and first row: replicas end theirs in
  /// any order.
  std::map<std::string_view, std::map<std::pair<uint32_t, uint64_t>, std::vector<float>>> terms;
  std::vector<NamedSpec> perRow; ///< Each as wide as its widest bucket.
  std::optional<SafetensorsWriter> predictions;
};

} // namespace neb
