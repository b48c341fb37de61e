#include "bundle/Bundle.h"

#include "runtime/format/BundleFile.h"
#include "runtime/format/Layout.h"
#include "support/Files.h"
#include "support/Sha256.h"

using namespace mlir;

namespace neb::bundle {
namespace {

void describeSplit(const job::Split &split, proto::Split &result) {
  result.set_file(split.file);
  result.set_rows(split.rows);
  result.set_sha256(split.sha256);
}

void describeData(const job::Job &job, std::span<const DataSet> sets, proto::Bundle &bundle) {
  size_t first = 0;
  for (auto [index, set] : llvm::enumerate(sets)) {
    proto::Data &data = index == 0 ? *bundle.mutable_data() : *bundle.add_further_data();
    if (set.isPaired)
      data.set_paired_with(first);
    else
      first = index;
    data.set_name(set.name);
    data.set_owner(set.owner);
    data.set_batch_size(set.batchSize);
    data.set_shuffle(job.train.shuffle);
    // Or else all data sets would draw the same dropout masks.
    data.set_seed(job.train.seed + (uint64_t{first} << 48));
    describeSplit(set.manifest.train, *data.mutable_train());
    if (set.manifest.eval)
      describeSplit(*set.manifest.eval, *data.mutable_eval());
  }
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
                            job.train.shuffle, job.train.seed, job.data().owner));
  for (const job::Cloud &cloud : job.clouds)
    digest.update(fmt::format("cloud {}\n", cloud.name));
  for (const job::Link &link : job.links)
    digest.update(fmt::format("link {} {}\n", link.first, link.second));
  for (const DataSet &set : compilation.data)
    for (const job::Split *split : set.manifest.splits())
      digest.update(fmt::format("data {} {} {}\n", split->rows, split->sha256, set.batchSize));

  ModuleOp module = *compilation.module;
  digest.update(module->getAttrOfType<StringAttr>(kDigestAttr).str());
  for (VariableOp variable : InitialWeights::stored(llvm::to_vector(module.getOps<VariableOp>()))) {
    NEB_TRY(compilation.weights.identify(variable, [&](std::span<const std::byte> bytes) -> Status {
      digest.update(bytes);
      return {};
    }));
  }
  return digest.finish();
}

void setRunTimeValues(const job::Job &job, std::span<const std::string> publicKeys,
                      proto::Bundle &bundle) {
  uint64_t rows = 0;
  for (size_t index = 0; index < dataSetCount(bundle); ++index)
    if (const proto::Data &data = dataSet(bundle, index); !data.has_paired_with())
      rows += data.train().rows();
  for (const auto &[key, text] : settingsAsText(job.train.settingsFor(static_cast<int64_t>(rows))))
    (*bundle.mutable_settings())[key] = text;
  for (auto [cloud, key, entry] :
       llvm::zip_equal(job.clouds, publicKeys, *bundle.mutable_clouds())) {
    entry.set_address(cloud.address);
    entry.set_public_key(key);
    entry.set_away_after_seconds(cloud.awayAfter.value_or(Seconds()).count());
    entry.clear_mirror();
    if (cloud.mirror)
      entry.set_mirror(*cloud.mirror);
  }
}

proto::Bundle describeCloud(const Compilation &compilation, job::CloudId id) {
  const job::Job &job = compilation.job;
  const job::Cloud &own = job.clouds[id];
  proto::Bundle bundle;
  bundle.set_plan_hash(compilation.plan.planHash);
  bundle.set_predicted_seconds_per_step(compilation.plan.secondsPerStep);
  bundle.set_is_confined(!compilation.plan.missingTrust.empty());
  bundle.set_sites_may_leave(job.sitesMayLeave());
  bundle.set_cloud(id);
  bundle.set_device(own.device);
  bundle.set_threads(own.threads.value_or(0));
  for (const job::Cloud &cloud : job.clouds)
    bundle.add_clouds()->set_name(cloud.name);
  for (const job::Link &link : job.links) {
    proto::Link &entry = *bundle.add_links();
    entry.set_first(link.first);
    entry.set_second(link.second);
    entry.set_bits_per_second(link.bandwidth.value_or(Bandwidth()).bitsPerSecond);
    entry.set_rtt_seconds(link.roundTrip.value_or(Seconds()).count());
    if (LinkOp planned = findLink(*compilation.module, job.clouds[link.first].name,
                                  job.clouds[link.second].name);
        planned && planned.getAdapts()) {
      entry.set_adaptive_bits(bitsOf(planned.getAllCodecs()[0].getForward().format));
      entry.set_least_bits(planned.getLeastBits());
    }
  }

  describeData(job, compilation.data, bundle);
  setRunTimeValues(job, std::vector<std::string>(job.clouds.size()), bundle);
  CloudProgram(*compilation.module, own.name).describe(bundle);
  return bundle;
}

Status writeCloud(const Compilation &compilation, proto::Bundle bundle,
                  const std::filesystem::path &folder) {
  CloudProgram program(*compilation.module, compilation.job.clouds[bundle.cloud()].name);
  NEB_TRY(compilation.weights.write(program.variables(), folder / kBundleWeightsFile, bundle));
  NEB_TRY(writeStages(program, folder / kStagesFile));
  return writeBundle(folder, std::move(bundle));
}

} // namespace neb::bundle
