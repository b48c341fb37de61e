// Several [[data]] tables, and the keys of [train] for data parallelism between clouds.
#include "frontends/job/Sections.h"

namespace neb::job {
namespace {

void checkNames(Table &root, std::span<const Data> sets) {
  for (size_t index = 0; index < sets.size(); ++index) {
    std::string key = fmt::format("data.{}.name", index);
    if (sets[index].name.empty() && sets.size() > 1)
      root.fail(key, "each of several [[data]] needs a name");
    if (std::ranges::count(sets.first(index), sets[index].name, &Data::name) > 0)
      root.fail(key, fmt::format("two data sets are named \"{}\"", sets[index].name));
  }
}

void checkOwners(Table &root, const Job &job, const std::vector<Data> &sets) {
  for (size_t index = 0; index < sets.size(); ++index) {
    auto key = [&](std::string_view name) { return fmt::format("data.{}.{}", index, name); };
    std::span earlier(sets.data(), index);
    if (std::ranges::count(earlier, sets[index].owner, &Data::owner) > 0)
      root.fail(key("cloud"), fmt::format("cloud \"{}\" owns two data sets; give each [[data]] "
                                          "its own cloud, or list all files in one",
                                          job.clouds[sets[index].owner].name));
    if (!sets[index].sharedWith.empty())
      root.fail(key("share_with"), "with strategy = \"data\" no row leaves its owner; remove "
                                   "share_with");
  }
  for (CloudId cloud = 0; cloud < job.clouds.size(); ++cloud)
    if (std::ranges::count(sets, cloud, &Data::owner) == 0)
      root.fail("train.strategy",
                fmt::format("with strategy = \"data\" each cloud trains on its own rows; add a "
                            "[[data]] with a name and cloud = \"{}\"",
                            job.clouds[cloud].name));
  if (job.train.batchSize < std::ssize(sets))
    root.fail("train.batch_size", fmt::format("train.batch_size counts the rows of all clouds, so "
                                              "it must be at least {}",
                                              sets.size()));
}

/// All clouds must add the same numbers, so an update is compressed once for all links.
void checkLinks(Table &root, const Job &job) {
  auto isAlike = [](const CodecPhase &a, const CodecPhase &b) {
    return a.fromStep == b.fromStep && a.backward == b.backward;
  };
  for (size_t index = 0; const Link &link : job.links) {
    bool startsAlike = link.backward == job.links[0].backward;
    if (!startsAlike || !std::ranges::equal(link.phases, job.links[0].phases, isAlike))
      root.fail(fmt::format("link.{}.{}", index, startsAlike ? "phases" : "backward"),
                "with strategy = \"data\" an update is compressed once for all links; give each "
                "the same backward codec and phases");
    ++index;
  }
}

} // namespace

std::optional<DataParallel> readStrategy(Table &table) {
  bool isData = table.choiceOrFirst<bool>("strategy", {"pipeline", "data"});
  DataParallel strategy{.syncEvery = table.integerOr("sync_every", 1, 1),
                        .outerLearningRate = table.numberOr("outer_learning_rate", 0.7, kPositive),
                        .outerMomentum = table.numberOr("outer_momentum", 0.5, kBelowOne)};
  if (!isData && strategy.syncEvery > 1)
    table.fail("sync_every", "train.sync_every is for strategy = \"data\"; a pipeline has nothing "
                             "to sync");
  for (std::string_view name : {"outer_learning_rate", "outer_momentum"})
    if (!isData && table.has(name))
      table.fail(name, fmt::format("train.{} is for strategy = \"data\"; remove it", name));
  return isData ? std::optional(strategy) : std::nullopt;
}

void readDataSets(Table &root, const std::filesystem::path &folder, Job &job) {
  std::vector<Data> &sets = job.dataSets;
  if (const Json *value = root.raw("data"); value && value->is_array())
    for (size_t count = root.entries("data"); sets.size() < count;)
      sets.push_back(readData(root.entry("data", sets.size()), folder, job));
  if (sets.empty())
    sets.push_back(readData(root.table("data"), folder, job));
  checkNames(root, sets);
  if (job.isEnsemble())
    return;

  if (!job.train.dataParallel && sets.size() > 1)
    root.fail("data.1", "a pipeline trains on one data set; list all files in one [data], or set "
                        "train.strategy = \"data\"");
  if (!job.train.dataParallel || job.clouds.empty())
    return;
  checkOwners(root, job, sets);
  checkLinks(root, job);
  if (!job.partition.route.empty() || !job.partition.cuts.empty())
    root.fail("partition", "with strategy = \"data\" each cloud has the whole model; remove "
                           "[partition]");
}

} // namespace neb::job
