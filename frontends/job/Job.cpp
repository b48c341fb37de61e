#include "frontends/job/Job.h"

#include "frontends/job/Parts.h"
#include "frontends/job/Sections.h"
#include "support/Names.h"
#include "support/Scores.h"

#include <fmt/format.h>

#include <cmath>

namespace neb::job {
namespace {

void readTables(Table root, const std::filesystem::path &folder, Job &job) {
  job.train = readTraining(root.table("train"));
  bool statesDropout = root.has("train") && root.raw("train")->contains("dropout");
  readTopology(root, job);
  readModels(root, folder, job);
  job.partition = readPartition(root.table("partition"), job);
  readDataSets(root, folder, job);
  checkEnsemble(root, job);
  checkKeepBest(root, job);
  if (auto &strategy = job.train.dataParallel;
      strategy && strategy->syncEvery > 1 && !job.train.settings.keepBest.empty()) {
    root.record("train.fragments", *(strategy->fragments = 1));
    root.record("train.sync_delay", *(strategy->delay = 0));
  }
  if (!job.models.empty() && !job.model().takesDropout && !statesDropout) {
    job.train.dropout = false;
    root.record("train.dropout", false);
  }
  // Only without a stream or a site can the others go on under the same plan. Else `nebula run`
  // makes another.
  if (!job.isEnsemble() && !job.sitesMayLeave())
    for (Cloud &cloud : job.clouds)
      cloud.awayAfter.reset();
  readPlanning(root, folder, job);
  for (Cloud &cloud : job.clouds)
    if (const Backend *backend = findBackend(cloud.device); backend && !cloud.memoryBytes)
      if (int64_t usual = backend->describe(job.targetOf(cloud)).usualMemoryBytes) {
        cloud.memoryBytes = usual;
        cloud.isMemoryAssumed = true;
      }
}

Json withoutRunTimeValues(Json resolved) {
  // Only some scores need the graphs to count classes.
  for (const std::string &key : runSettingKeys())
    if (Json &value = resolved["train"][key];
        !value.is_string() || !isClassScore(value.get<std::string>()))
      resolved["train"].erase(key);
  resolved["train"].erase("epochs");
  for (Json &cloud : resolved["cloud"])
    for (const char *key :
         {"address", "ssh", "folder", "slurm", "public_key", "mirror_to", "away_after"})
      cloud.erase(key);
  auto eachOf = [](Json &tables) {
    return tables.is_object() ? std::span(&tables, 1)
                              : std::span(tables.get_ref<Json::array_t &>());
  };
  // A stored job's hash has none of the keys that came after release 0.1.0.
  auto dropUnset = [](Json &table, std::initializer_list<const char *> keys) {
    for (const char *key : keys)
      if (table[key].is_null())
        table.erase(key);
  };
  auto dropUsualDecay = [](Json &table) {
    if (table.is_object() && table.value("decay_biases_and_norms", Json()) == true)
      table.erase("decay_biases_and_norms");
  };
  dropUsualDecay(resolved["train"]);
  dropUnset(resolved["train"], {"fragments", "sync_delay"});
  for (Json &cloud : resolved["cloud"])
    dropUnset(cloud, {"site"});
  for (Json &model : eachOf(resolved["model"])) {
    dropUnset(model, {"quantize", "adapter", "special_tokens"});
    if (model.contains("train"))
      dropUsualDecay(model["train"]);
  }
  for (Json &link : eachOf(resolved["link"]))
    dropUnset(link, {"adapt"});
  for (Json &set : eachOf(resolved["data"])) {
    set.erase("trust");
    dropUnset(set, {"source_language", "target_language", "skip_broken_rows", "unlabelled", "mix",
                    "dataset", "subset", "revision"});
  }
  return resolved;
}

Json describeTraits(const Job &job, CloudId id) {
  const Cloud &cloud = job.clouds[id];
  auto states = [&](std::string_view key) {
    return job.states(fmt::format("cloud.{}.{}", id, key));
  };
  // In the form that `neb-run --describe-machine` takes.
  std::string device = cloud.device;
  if (states(findBackend(cloud.device)->variantKey))
    device += ":" + cloud.variant;
  Traits traits = traitsOf(job.targetOf(cloud));
  return {{"is_host", traits.isHost},
          {"has_own_memory", traits.hasOwnMemory},
          {"may_be_away", cloud.awayAfter.has_value()},
          {"stated_device", states("device") ? Json(device) : Json()}};
}

std::string print(const Json &json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace);
}

} // namespace

RunSettings Training::settingsFor(int64_t rows) const {
  RunSettings result = settings;
  if (epochs) {
    int64_t stepsPerEpoch = (rows + batchSize - 1) / batchSize;
    result.steps =
        std::llround(std::clamp<double>(*epochs * stepsPerEpoch, 1, Table::kLargestCount));
  }
  return result;
}

std::string Member::outputFor(const std::string &input) const {
  auto renamed = renames.find(input);
  return renamed == renames.end() ? input : renamed->second;
}

std::string Model::keyOf(std::string_view name) const {
  return member ? fmt::format("model.{}.{}", member->position, name)
                : fmt::format("model.{}", name);
}

bool Job::sitesMayLeave() const {
  auto isPlain = [](const Cloud &cloud) { return !cloud.site && !cloud.mirror; };
  return train.dataParallel && train.settings.keepBest.empty() &&
         2 * links.size() == clouds.size() * (clouds.size() - 1) &&
         std::ranges::all_of(clouds, isPlain) &&
         std::ranges::any_of(clouds,
                             [](const Cloud &cloud) { return cloud.awayAfter.has_value(); });
}

const Model *Job::findModel(std::string_view name) const {
  auto found = std::ranges::find_if(
      models, [&](const Model &model) { return model.member && model.member->name == name; });
  return found == models.end() ? nullptr : &*found;
}

const Data *Job::findData(std::string_view name) const {
  auto found = std::ranges::find(dataSets, name, &Data::name);
  return found == dataSets.end() ? nullptr : &*found;
}

const Link *Job::findLink(CloudId first, CloudId second) const {
  auto found = std::ranges::find_if(links, [&](const Link &link) {
    return std::minmax(link.first, link.second) == std::minmax(first, second);
  });
  return found == links.end() ? nullptr : &*found;
}

std::string Job::where(std::string_view key) const { return locate(locations, key); }

Result<CloudId> Job::findCloud(std::string_view name) const {
  std::vector<std::string> names;
  for (const Cloud &cloud : clouds) {
    if (cloud.name == name)
      return names.size();
    names.push_back(cloud.name);
  }
  std::string hint = suggestNearest(name, names);
  if (hint.empty())
    hint = fmt::format("; the job's clouds are {}", fmt::join(names, ", "));
  return badInput("names cloud \"{}\"{}", name, hint);
}

Result<Job> readJob(const std::filesystem::path &file, std::span<const std::string> overrides) {
  NEB_ASSIGN(Document document, loadDocument(file, overrides));
  Job job;
  Reading reading{document};
  readTables(Table(reading), std::filesystem::absolute(file).parent_path(), job);
  if (reading.firstUnknownKey)
    return tl::unexpected(*reading.firstUnknownKey);
  if (reading.firstError)
    return tl::unexpected(*reading.firstError);

  job.locations = document.locations;
  for (const std::string &key : document.removed)
    job.locations.erase(key);
  relocate(job, "data.0", "data");
  if (Json &models = reading.resolved["model"]; models.is_array() && models.size() == 1) {
    models = Json(models[0]);
    relocate(job, "model.0", "model");
  }
  job.compiledJson = print(withoutRunTimeValues(reading.resolved));
  reading.resolved["locations"] = job.locations;
  for (CloudId id = 0; id < job.clouds.size(); ++id)
    reading.resolved["traits"][job.clouds[id].name] = describeTraits(job, id);
  for (size_t index = 0; index < job.links.size(); ++index)
    reading.resolved["link"][index]["adapt"] = job.links[index].adapts;
  job.json = print(reading.resolved);
  return job;
}

} // namespace neb::job
