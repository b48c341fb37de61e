#include "driver/Origin.h"

#include "runtime/checkpoint/JsonFile.h"
#include "support/Sha256.h"

#include <set>

namespace neb {
namespace {

namespace fs = std::filesystem;
using job::kManifestFile;

constexpr const char *kStateFile = "state.json";
constexpr const char *kPrivateFile = "private.json";
constexpr std::string_view kPrefix = "origin.";
constexpr const char *kSourcesKey = "origin.sources";
constexpr const char *kEarlierPlansKey = "origin.earlier_plans";
constexpr const char *kDigestKey = "origin.sha256";

std::string graphKey(const job::Model &model) { return "origin.graph/" + model.prefix(); }
std::string dataKey(const job::Data &data) { return "origin.data/" + data.name; }

std::string digestOf(const ModelIdentity &origin) {
  std::string text;
  for (const auto &[key, value] : origin)
    if (key != kDigestKey)
      text += fmt::format("{}\n{}\n", key, value);
  return sha256(text);
}

/// Empty for a run that was compiled before origins were recorded.
Result<ModelIdentity> readOrigin(const fs::path &checkpoint) {
  Json state = readJson(checkpoint / kStateFile);
  ModelIdentity origin;
  for (const auto &[key, value] : state["model"].items())
    if (key.starts_with(kPrefix) && value.is_string())
      origin[key] = value.get<std::string>();
  if (!origin.empty() && origin[kDigestKey] != digestOf(origin))
    return badInput("{}: has changed since it was saved; copy it again",
                    (checkpoint / kStateFile).string());
  return origin;
}

/// The files that describe prepared data, by name, without what they say of the rows.
Result<Json> summarizeData(const fs::path &folder) {
  NEB_TRY(job::readManifest(folder));
  NEB_ASSIGN(std::string text, readFile(folder / kManifestFile));
  Json files;
  files[kManifestFile] = Json::parse(text);
  for (Json &split : files[kManifestFile]["splits"])
    split.erase("lengths");
  if (Json rest = readJson(folder / kPrivateFile); !rest.is_null())
    files[kPrivateFile] = rest;
  for (Json &file : files)
    if (Json &preparation = file["preparation"]; preparation.is_object())
      for (const char *key : {"columns", "counts", "notes"})
        preparation.erase(key);
  return files;
}

/// A head's rows keep their meaning only while the classes keep their places.
Status checkClasses(const job::Job &job, const Json &then, const Json &now) {
  Json before = then.value("label_names", Json()), after = now.value("label_names", Json());
  if (!before.is_array() || !after.is_array())
    return {};
  // A manifest does not name its rare classes, and other data has other rare ones.
  for (const Json &manifest : {then, now})
    for (size_t rare : manifest.value("rare_classes", std::vector<size_t>()))
      if (rare < std::min(before.size(), after.size()))
        before[rare] = after[rare];
  if (before == after)
    return {};
  return badInput("{}: the earlier run has the classes {}, and this data has {}; list the run's in "
                  "label_names, or export that run and make the result this job's model",
                  job.where("data"), before.dump(), after.dump());
}

/// Adds the plans that an earlier checkpoint was trained under, and the data that it names.
Status inherit(const fs::path &checkpoint, std::set<std::string> &plans,
               std::map<std::string, Json> &data) {
  NEB_ASSIGN(ModelIdentity origin, readOrigin(checkpoint));
  plans.insert(member<std::string>(readJson(checkpoint / kStateFile), "plan_hash").value_or(""));
  for (const auto &[key, value] : origin) {
    if (key == kEarlierPlansKey)
      plans.merge(Json::parse(value).get<std::set<std::string>>());
    else if (key.starts_with(dataKey({})))
      data[key] = Json::parse(value);
  }
  return {};
}

} // namespace

Result<std::map<job::CloudId, ModelIdentity>> recordOrigins(const OpenJob &source,
                                                            const std::string &sources,
                                                            std::span<const fs::path> earlier) {
  const job::Job &job = source.job;
  std::set<std::string> earlierPlans;
  std::map<std::string, Json> earlierData;
  for (const fs::path &checkpoint : earlier)
    NEB_TRY(inherit(checkpoint, earlierPlans, earlierData));

  ModelIdentity common;
  if (!sources.empty())
    common[kSourcesKey] = sources;
  if (!earlierPlans.empty())
    common[kEarlierPlansKey] = Json(earlierPlans).dump();
  for (const job::Model &model : job.models)
    if (!model.onnxFile.empty()) {
      NEB_ASSIGN(common[graphKey(model)], sha256OfFile(model.onnxFile));
    }

  std::map<job::CloudId, ModelIdentity> origins;
  for (auto [id, cloud] : llvm::enumerate(job.clouds))
    origins[id] = common;
  for (auto [index, data] : llvm::enumerate(job.dataSets)) {
    // Any one data-parallel cloud exports the model, whose head was made for the first data set.
    size_t described = job.train.dataParallel ? 0 : index;
    if (source.dataFolders[described].empty())
      continue;
    NEB_ASSIGN(Json summary, summarizeData(source.dataFolders[described]));
    std::string key = dataKey(job.dataSets[described]);
    for (const auto &[earlierKey, then] : earlierData)
      if (earlierKey == key || !job.isEnsemble())
        NEB_TRY(checkClasses(job, then.at(kManifestFile), summary.at(kManifestFile)));
    origins[data.owner][key] = summary.dump();
  }
  for (auto &[id, origin] : origins) {
    std::string digest = digestOf(origin);
    origin[kDigestKey] = digest;
  }
  return origins;
}

Status checkOrigin(const fs::path &checkpoint, const job::Job &job) {
  NEB_ASSIGN(ModelIdentity origin, readOrigin(checkpoint));
  for (const job::Model &model : job.models) {
    auto recorded = origin.find(graphKey(model));
    if (recorded == origin.end() || model.onnxFile.empty())
      continue;
    NEB_ASSIGN(std::string digest, sha256OfFile(model.onnxFile));
    if (digest != recorded->second)
      return badInput("{}: {} has changed since the run began; put back the file that the run was "
                      "compiled with, whose SHA-256 is {}",
                      job.where(model.keyOf("source")), model.onnxFile.string(), recorded->second);
  }
  return {};
}

} // namespace neb
