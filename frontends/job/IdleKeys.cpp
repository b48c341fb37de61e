#include "frontends/job/IdleKeys.h"

#include "frontends/job/Tasks.h"
#include "support/Names.h"

#include <fmt/format.h>

#include <algorithm>

namespace neb::job {
namespace {

class IdleKeys {
public:
  IdleKeys(const Job &job, int64_t steps) : job(job), steps(steps) {
    checkTraining();
    for (const Model &model : job.models)
      checkModel(model);
    for (size_t index = 0; index < job.clouds.size(); ++index)
      checkCloud(index, fmt::format("cloud.{}", index));
    for (size_t index = 0; index < job.links.size(); ++index)
      checkLink(job.links[index], fmt::format("link.{}", index));
  }

  std::vector<std::string> warnings;

private:
  void note(bool isIdle, const std::string &key, std::string_view reason) {
    if (isIdle && job.states(key))
      warnings.push_back(fmt::format("{}: {} has no effect: {}", job.where(key), key, reason));
  }

  bool hasSsh(const Cloud &cloud) const {
    return job.states(fmt::format("cloud.{}.ssh", &cloud - job.clouds.data()));
  }

  void checkTraining() {
    const Training &train = job.train;
    auto follows = [&](const Cloud &cloud) {
      return traitsOf(job.targetOf(cloud)).precision == train.precision;
    };
    note(std::ranges::none_of(job.clouds, follows), "train.precision",
         "no cloud's device takes that precision");
    note(train.precision == Precision::Int8 &&
             std::ranges::none_of(job.models, &Model::quantizedBits),
         "train.precision", "\"int8\" is for quantized weights, and the job has no model.quantize");
    auto isMirrored = [&](const Cloud &cloud) { return cloud.mirror || hasSsh(cloud); };
    note(std::ranges::none_of(job.clouds, isMirrored), "train.mirror_every",
         "no cloud has mirror_to or ssh");
    note(job.clouds.size() == 1, "train.peer_timeout", "the job has one cloud");
    note(train.settings.evalEvery > 0 && std::ranges::none_of(job.dataSets, &Data::mayEvaluate),
         "train.eval_every", "the job has no data.eval or data.eval_fraction");
    for (const char *key : {"train.outer_learning_rate", "train.outer_momentum"})
      note(train.dataParallel && train.dataParallel->syncEvery == 1, key,
           "there is no outer step unless train.sync_every is above 1");
    if (train.settings.warmupSteps >= steps)
      warnings.push_back(fmt::format(
          "{}: train.warmup_steps is {} and the run has {} step{}, so it never reaches its "
          "learning_rate",
          job.where("train.warmup_steps"), train.settings.warmupSteps, steps,
          steps == 1 ? "" : "s"));
  }

  void checkModel(const Model &model) {
    for (const auto &[name, key] : taskKeys("model"))
      note(!key.isFor(model), model.keyOf(name),
           fmt::format("it is for {}{}{}", listInWords(key.tasks),
                       key.form.contains("hint") ? "; " : "", key.form.value("hint", "")));
    note(model.onnxFile.empty(), model.keyOf("shared_initializers"),
         "a Hugging Face model says itself which weights are tied");
    note(std::ranges::all_of(job.dataSets, &Data::isTensors), model.keyOf("tokenizer"),
         "the data is tensors already");
    note(model.lora && model.lora->dropout > 0 && !job.train.dropout, model.keyOf("lora.dropout"),
         "train.dropout is false");
  }

  void checkCloud(CloudId id, const std::string &key) {
    const Cloud &cloud = job.clouds[id];
    note(traitsOf(job.targetOf(cloud)).hasOwnMemory, key + ".target",
         "this device runs no code that is built for the host");
    if (job.isEnsemble() || job.sitesMayLeave())
      return;
    if (!hasSsh(cloud) && job.train.dataParallel)
      note(true, key + ".away_after",
           "sites go on by themselves only if each is one cloud with links "
           "to all others, and with no mirror_to or keep_best");
    else if (!hasSsh(cloud))
      note(true, key + ".away_after", "`nebula run` goes on only without a cloud that has ssh");
    else
      note(!job.train.dataParallel && job.data().owner == id, key + ".away_after",
           "the others cannot go on without the cloud that owns the data");
  }

  void checkLink(const Link &link, const std::string &key) {
    auto checkForward = [&](const Codec &forward, const Codec &backward, const std::string &table) {
      note(job.joinsSites(link) && forward != backward, table + ".forward",
           "with strategy = \"data\" only updates cross, and they take the backward codec");
    };
    checkForward(link.forward, link.backward, key);
    for (size_t index = 0; const CodecPhase &phase : link.phases)
      checkForward(phase.forward, phase.backward, fmt::format("{}.phases.{}", key, index++));
    for (const CodecPhase &phase : link.phases)
      if (phase.fromStep > steps)
        warnings.push_back(
            fmt::format("{}: the phase from step {} has no effect: the run ends at step {}",
                        job.where(key + ".phases"), phase.fromStep, steps));
  }

  const Job &job;
  int64_t steps;
};

} // namespace

std::vector<std::string> describeIdleKeys(const Job &job, int64_t steps) {
  return IdleKeys(job, steps).warnings;
}

} // namespace neb::job
