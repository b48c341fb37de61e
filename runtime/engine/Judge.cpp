#include "runtime/engine/Judge.h"

#include "support/Scores.h"

#include <cmath>

namespace neb {
namespace {

std::optional<double> scoreOf(const EvalRecord &evaluation, const std::string &name) {
  if (auto found = evaluation.others.find(name); found != evaluation.others.end())
    return found->second;
  if (name == kAccuracyScore)
    return evaluation.accuracy;
  if (!evaluation.loss || !isBestWhenLowest(name))
    return std::nullopt;
  // JSON has no infinity.
  if (name == kPerplexityScore)
    return std::exp(std::min(*evaluation.loss, 700.0));
  return name == kRmseScore ? std::sqrt(*evaluation.loss) : *evaluation.loss;
}

} // namespace

void Judge::report(int64_t step, const std::optional<EvalRecord> &evaluation) {
  sitting = step;
  proto::Notice notice;
  proto::Scored &scored = *notice.mutable_scored();
  scored.set_step(step);
  if (auto score = evaluation ? scoreOf(*evaluation, cloud.settings.keepBest) : std::nullopt) {
    scored.set_score(*score);
    scored.set_targets(evaluation->targets);
  }
  note(cloud.id(), scored);
  notices.post(std::move(notice));
}

std::set<CloudId> Judge::awaited() const {
  std::set<CloudId> clouds;
  for (CloudId other = 0; other < cloud.cloudCount(); ++other)
    if (notices.reaches(other) && !heard.at(*sitting).contains(other))
      clouds.insert(other);
  return clouds;
}

Result<Standing> Judge::conclude() {
  int64_t step = *std::exchange(sitting, std::nullopt);
  double sum = 0, targets = 0;
  for (const auto &[origin, scored] : heard[step]) {
    sum += scored.score() * scored.targets();
    targets += scored.targets();
  }
  heard.erase(heard.begin(), heard.upper_bound(step));
  Standing standing = cloud.standing;
  if (targets <= 0)
    return badInput(R"(train.keep_best is "{}", and the evaluation has no such score; try "loss")",
                    standing.score);
  if (standing.judgedStep >= step)
    return standing;
  double value = sum / targets;
  bool isBetter =
      isBestWhenLowest(standing.score) ? value < standing.bestValue : value > standing.bestValue;
  if (isBetter || standing.bestStep == 0)
    standing = {standing.score, step, value};
  else
    ++standing.misses;
  standing.judgedStep = standing.lastStep = step;
  return standing;
}

} // namespace neb
