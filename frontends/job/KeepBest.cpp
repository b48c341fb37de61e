// The rules for train.keep_best and train.patience.
#include "frontends/job/Sections.h"
#include "support/Scores.h"

#include <fmt/ranges.h>

namespace neb::job {
namespace {

std::vector<std::string> listScores(const Model &model) {
  std::vector<std::string> scores{std::string(kLossScore)};
  if (model.loss == Loss::CrossEntropy) {
    scores.emplace_back(kAccuracyScore);
    if (model.classifiesRows || model.task.empty())
      scores.insert(scores.end(), kClassScores.begin(), kClassScores.end());
    if (!model.classifiesRows)
      scores.emplace_back(kPerplexityScore);
  }
  if (model.loss == Loss::MeanSquaredError)
    scores.emplace_back(kRmseScore);
  scores.insert(scores.end(), model.scores.begin(), model.scores.end());
  return scores;
}

} // namespace

void checkKeepBest(Table &root, const Job &job) {
  const RunSettings &settings = job.train.settings;
  auto fail = [&](const std::string &message) { root.fail("train.keep_best", message); };
  if (settings.keepBest.empty() && settings.patience > 0)
    root.fail("train.patience", "train.patience counts evaluations that do not improve a score; "
                                "name that score, as in keep_best = \"loss\"");
  if (settings.keepBest.empty() || job.models.empty())
    return;
  if (std::vector scores = listScores(job.model());
      std::ranges::count(scores, settings.keepBest) == 0)
    fail(fmt::format("train.keep_best must be a score that the clouds work out as they train, "
                     "which for this model is one of {}; not \"{}\"",
                     fmt::join(scores, ", "), settings.keepBest));
  if (std::ranges::none_of(job.dataSets, &Data::mayEvaluate))
    fail("train.keep_best needs rows to score on; add data.eval or data.eval_fraction");
  if (settings.evalEvery == 0)
    fail("train.keep_best chooses among evaluated steps, and only the last one is; set "
         "train.eval_every");
  if (job.train.dataParallel && settings.evalEvery % job.train.dataParallel->syncEvery != 0)
    fail("the clouds have one model only after a sync, so with train.keep_best, train.eval_every "
         "must be a multiple of train.sync_every");
  if (const auto &strategy = job.train.dataParallel;
      strategy && (strategy->fragments > 1 || strategy->delay > 0))
    fail("sites that sync in fragments or with a delay have one model only at the end; remove "
         "train.keep_best, or train.fragments and train.sync_delay");
  if (job.isEnsemble() && std::ranges::any_of(job.clouds, [](const Cloud &cloud) {
        return cloud.awayAfter.has_value();
      }))
    fail("scores of steps without some cloud's stream do not compare with the others; remove "
         "train.keep_best or away_after");
}

} // namespace neb::job
