#include "driver/ModelIdentity.h"

#include "driver/Origin.h"
#include "support/Sha256.h"

#include <llvm/ADT/StringExtras.h>

namespace neb {

Result<ModelIdentity> identifyModel(const job::Job &job, const OpenModels &models) {
  Sha256 digest;
  auto absorb = [&](std::span<const std::byte> bytes) -> Status {
    digest.update(bytes);
    return {};
  };
  // A drawn weight that trains needs no starting value, but the job may freeze it. Release 0.1
  // marked no head, and its draws depend on the machine.
  for (auto [spec, model] : llvm::zip(job.models, models))
    for (const OnnxVariable &variable : model->variables())
      if (!variable.isFresh || (variable.isHead && !spec.freeze.empty()))
        NEB_TRY(variable.source ? absorb(asBytes(variable.source->identity()))
                                : model->streamVariable(variable.name, absorb));

  std::vector<std::string> adapters;
  for (const job::Model &model : job.models)
    if (const std::optional<job::Lora> &lora = model.lora)
      adapters.push_back(fmt::format("{{ rank = {}, alpha = {} }}{}", lora->rank, lora->alpha,
                                     model.member ? " in " + model.scope() : ""));
  const std::optional<job::LowRankSplit> &split = job.model().lowRankSplit;
  return ModelIdentity{
      {kWeightsIdentity, digest.finish()},
      {"model.lora", adapters.empty() ? "none" : llvm::join(adapters, ", ")},
      {"model.low_rank_split",
       split ? fmt::format("{{ block = {}, rank = {} }}", split->block, split->rank) : "none"}};
}

Status checkCheckpoints(const JobOptions &options,
                        std::span<const std::filesystem::path> checkpoints, bool comparesWeights) {
  NEB_ASSIGN(job::Job job, job::readJob(options.file, options.overrides));
  NEB_ASSIGN(OpenModels models, openModels(job, options));
  NEB_ASSIGN(ModelIdentity identity, identifyModel(job, models));
  if (!comparesWeights)
    identity.erase(kWeightsIdentity);
  NEB_TRY(checkTrainedWeights(checkpoints, identity));
  for (const std::filesystem::path &checkpoint : checkpoints)
    NEB_TRY(checkOrigin(checkpoint, job));
  return {};
}

} // namespace neb
