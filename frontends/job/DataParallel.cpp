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
    auto isOutside = [&](CloudId cloud) { return job.siteOf(cloud) != sets[index].owner; };
    if (std::ranges::any_of(sets[index].sharedWith, isOutside))
      root.fail(key("share_with"),
                "with strategy = \"data\" no row leaves its owner's site; remove "
                "the other clouds from share_with");
    if (job.clouds[sets[index].owner].site)
      root.fail(fmt::format("cloud.{}.site", sets[index].owner),
                "a cloud that owns data is a site of its own; remove site");
  }
  for (CloudId cloud = 0; cloud < job.clouds.size(); ++cloud)
    if (std::ranges::count(sets, job.siteOf(cloud), &Data::owner) == 0)
      root.fail("train.strategy",
                fmt::format("with strategy = \"data\" each cloud trains on its own rows; add a "
                            "[[data]] with a name and cloud = \"{}\", or let its site name a cloud "
                            "that has one",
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
  auto first = std::ranges::find_if(job.links, std::bind_front(&Job::joinsSites, &job));
  for (size_t index = 0; index < job.links.size(); ++index) {
    const Link &link = job.links[index];
    if (!job.joinsSites(link))
      continue;
    bool startsAlike = link.backward == first->backward;
    if (!startsAlike || !std::ranges::equal(link.phases, first->phases, isAlike))
      root.fail(fmt::format("link.{}.{}", index, startsAlike ? "phases" : "backward"),
                "with strategy = \"data\" an update is compressed once for all links; give each "
                "the same backward codec and phases");
  }
}

/// A site's pipeline uses only its own links.
void checkSites(Table &root, const Job &job) {
  std::vector<CloudId> reached;
  std::ranges::transform(job.dataSets, std::back_inserter(reached), &Data::owner);
  for (size_t next = 0; next < reached.size(); ++next)
    for (CloudId cloud = 0; cloud < job.clouds.size(); ++cloud)
      if (job.siteOf(cloud) == job.siteOf(reached[next]) && job.findLink(cloud, reached[next]) &&
          std::ranges::count(reached, cloud) == 0)
        reached.push_back(cloud);
  for (CloudId cloud = 0; cloud < job.clouds.size(); ++cloud)
    if (job.clouds[cloud].site && std::ranges::count(reached, cloud) == 0)
      root.fail(fmt::format("cloud.{}.site", cloud),
                fmt::format("no links within its site lead to cloud \"{0}\"; add a [[link]] with "
                            "between = [\"{1}\", \"{0}\"]",
                            job.clouds[cloud].name, job.clouds[job.siteOf(cloud)].name));
}

} // namespace

std::optional<DataParallel> readStrategy(Table &table) {
  bool isData = table.choiceOrFirst<bool>("strategy", {"pipeline", "data"});
  DataParallel strategy{.syncEvery = table.integerOr("sync_every", 1, 1),
                        .outerLearningRate = table.numberOr("outer_learning_rate", 0.7, kPositive),
                        .outerMomentum = table.numberOr("outer_momentum", 0.5, kBelowOne)};
  strategy.fragments = table.integer("fragments", 1, std::min<int64_t>(strategy.syncEvery, 256));
  strategy.delay = table.integer("sync_delay", 0, strategy.syncEvery - 1);
  if (!isData && strategy.syncEvery > 1)
    table.fail("sync_every", "train.sync_every is for strategy = \"data\"; a pipeline has nothing "
                             "to sync");
  for (std::string_view name : {"outer_learning_rate", "outer_momentum", "fragments", "sync_delay"})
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
  for (CloudId cloud = 0; cloud < job.clouds.size(); ++cloud)
    if (job.clouds[cloud].site && !job.train.dataParallel)
      root.fail(fmt::format("cloud.{}.site", cloud), "site is for strategy = \"data\"; remove it");
  if (job.isEnsemble())
    return;

  if (!job.train.dataParallel && sets.size() > 1)
    root.fail("data.1", "a pipeline trains on one data set; list all files in one [data], or set "
                        "train.strategy = \"data\"");
  if (!job.train.dataParallel || job.clouds.empty())
    return;
  checkOwners(root, job, sets);
  checkSites(root, job);
  checkLinks(root, job);
  if (!job.partition.route.empty() || !job.partition.cuts.empty())
    root.fail("partition", "with strategy = \"data\" each site is planned by itself; remove "
                           "[partition]");
}

} // namespace neb::job
