#include "bundle/Bundle.h"

#include "bundle/CloudProgram.h"
#include "runtime/format/BundleFile.h"
#include "support/Files.h"
#include "support/Sha256.h"

using namespace mlir;

namespace neb::bundle {
namespace {

void hashProgram(ModuleOp module, Sha256 &digest) {
  for (Operation &op : *module.getBody()) {
    // The codecs of links and the cuts of the route show in the graphs.
    if (!isa<GraphOp, VariableOp>(op))
      continue;
    std::string text;
    llvm::raw_string_ostream stream(text);
    op.print(stream, OpPrintingFlags().useLocalScope().assumeVerified());
    digest.update(text);
  }
}

void describeSplit(const job::Split &split, proto::Split &result) {
  result.set_file(split.file);
  result.set_rows(split.rows);
  result.set_sha256(split.sha256);
}

Status writeStages(const CloudProgram &program, const std::filesystem::path &file) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  program.print(stream);
  return writeFile(file, text);
}

} // namespace

Result<std::string> hashPlan(const Compilation &compilation) {
  const job::Job &job = compilation.job;
  Sha256 digest;
  digest.update(fmt::format("batch {} shuffle {} seed {} owner {}\n", job.train.batchSize,
                            job.train.shuffle, job.train.seed, job.data.owner));
  for (const job::Cloud &cloud : job.clouds)
    digest.update(fmt::format("cloud {}\n", cloud.name));
  for (const job::Link &link : job.links)
    digest.update(fmt::format("link {} {}\n", link.first, link.second));
  for (const job::Split *split : compilation.data.splits())
    digest.update(fmt::format("data {} {}\n", split->rows, split->sha256));

  ModuleOp module = *compilation.module;
  hashProgram(module, digest);
  for (VariableOp variable : module.getOps<VariableOp>()) {
    if (!InitialWeights::isStored(variable))
      continue;
    NEB_TRY(compilation.weights.stream(variable, [&](std::span<const std::byte> bytes) -> Status {
      digest.update(bytes);
      return {};
    }));
  }
  return digest.finish();
}

void setRunTimeValues(const job::Job &job, std::span<const std::string> publicKeys,
                      proto::Bundle &bundle) {
  for (const auto &[key, text] :
       settingsAsText(job.train.settingsFor(static_cast<int64_t>(bundle.data().train().rows()))))
    (*bundle.mutable_settings())[key] = text;
  for (auto [cloud, key, entry] :
       llvm::zip_equal(job.clouds, publicKeys, *bundle.mutable_clouds())) {
    entry.set_address(cloud.address);
    entry.set_public_key(key);
    entry.clear_mirror();
    if (cloud.mirror)
      entry.set_mirror(*cloud.mirror);
  }
}

proto::Bundle describeJob(const Compilation &compilation, const std::string &planHash,
                          double predictedSeconds) {
  const job::Job &job = compilation.job;
  proto::Bundle bundle;
  bundle.set_plan_hash(planHash);
  bundle.set_predicted_seconds_per_step(predictedSeconds);
  for (const job::Cloud &cloud : job.clouds)
    bundle.add_clouds()->set_name(cloud.name);
  for (const job::Link &link : job.links) {
    proto::Link &entry = *bundle.add_links();
    entry.set_first(link.first);
    entry.set_second(link.second);
    entry.set_bits_per_second(link.bandwidth.value_or(Bandwidth()).bitsPerSecond);
    entry.set_rtt_seconds(link.roundTrip.value_or(Seconds()).count());
  }

  proto::Data &data = *bundle.mutable_data();
  data.set_owner(job.data.owner);
  data.set_batch_size(job.train.batchSize);
  data.set_shuffle(job.train.shuffle);
  data.set_seed(job.train.seed);
  describeSplit(compilation.data.train, *data.mutable_train());
  if (compilation.data.eval)
    describeSplit(*compilation.data.eval, *data.mutable_eval());
  return bundle;
}

DeviceTarget targetOf(const job::Job &job, job::CloudId cloud) {
  const job::Cloud &spec = job.clouds[cloud];
  return {spec.device, spec.target, spec.arch, spec.npuTarget, job.train.precision};
}

Status writeCloud(const Compilation &compilation, proto::Bundle common, job::CloudId cloud,
                  const std::filesystem::path &folder) {
  const job::Cloud &spec = compilation.job.clouds[cloud];
  if (spec.devices > 1 || spec.replicas > 1)
    return badInput("{}: this release runs each cloud as one process on one device",
                    compilation.job.where(fmt::format("cloud.{}", cloud)));
  CloudProgram program(*compilation.module, spec.name);
  NEB_TRY(createFolder(folder / kBundleProgramFolder));
  NEB_TRY(compileStages(targetOf(compilation.job, cloud), program.stages(),
                        folder / kBundleProgramFolder));
  NEB_TRY(compilation.weights.write(program.variables(), folder / kBundleWeightsFile));
  NEB_TRY(writeStages(program, folder / kStagesFile));

  proto::Bundle bundle = std::move(common);
  bundle.set_cloud(cloud);
  bundle.set_device(spec.device);
  bundle.set_threads(spec.threads.value_or(0));
  bundle.set_speed(ModuleOp(*compilation.module).lookupSymbol<CloudOp>(spec.name).getSpeed());
  program.describe(bundle);
  return writeBundle(folder, std::move(bundle));
}

} // namespace neb::bundle
