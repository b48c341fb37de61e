#include "runtime/engine/LocalCloud.h"

#include "support/Sites.h"

#include <algorithm>

namespace neb {
namespace {

bool isDue(int64_t step, int64_t interval, int64_t lastStep) {
  return step > 0 && (step == lastStep || (interval > 0 && step % interval == 0));
}

std::vector<Device *> devicesOf(const Layout &layout, Device &first, Cluster *cluster) {
  std::vector<Device *> devices = {&first};
  while (devices.size() < layout.ranks())
    devices.push_back(&cluster->device(devices.size()));
  return devices;
}

} // namespace

LocalCloud::LocalCloud(const proto::Bundle &bundle, std::filesystem::path bundleFolder,
                       const RunSettings &settings, RunFolder &run, Device &device, Trace *trace,
                       Cluster *cluster)
    : bundle(bundle), bundleFolder(std::move(bundleFolder)), settings(settings),
      standing(run.checkpoints().standingAt(run.milestones().finishedStep, settings.keepBest)),
      run(run), trace(trace), cluster(cluster), layout(bundle),
      devices(devicesOf(layout, device, cluster)), peers(peersOf(bundle)), program(bundle),
      variables(bundle, devices), peakPoolBytes(layout.ranks()) {}

Status LocalCloud::openData(const std::filesystem::path &folder) {
  for (size_t index : dataSetsOwnedBy(bundle, id())) {
    std::filesystem::path own = dataSetFolder(bundle, index, folder);
    NEB_ASSIGN(Dataset train, Dataset::open(own, bundle, proto::Graph::TRAIN, index));
    trainData.emplace(index, std::move(train));
    if (!dataSet(bundle, index).has_eval())
      continue;
    NEB_ASSIGN(Dataset eval, Dataset::open(own, bundle, proto::Graph::EVAL, index));
    evalData.emplace(index, std::move(eval));
  }
  return {};
}

bool LocalCloud::mayGoOnWithout(const std::set<CloudId> &sites, std::set<CloudId> blank) const {
  size_t count = cloudCount();
  for (CloudId site : sites)
    if (!mayBeAway(site) || (sharesAdding(count) && sites.contains(standInOf(site, count))))
      return false;
  if (sites.empty())
    return true;
  // A site that may not be away settles which group goes on. Else the larger does, or the first's.
  bool mayAllLeave = true;
  for (CloudId site = 0; site < count; ++site) {
    if (!mayBeAway(site) && !blank.contains(site))
      return true;
    mayAllLeave &= mayBeAway(site);
  }
  blank.insert(sites.begin(), sites.end());
  return mayAllLeave && 2 * blank.size() + blank.contains(0) <= count;
}

std::vector<uint32_t> LocalCloud::updatesAt(int64_t step) const {
  std::vector<uint32_t> updates;
  for (uint32_t index = 0; const proto::Graph &graph : bundle.graphs()) {
    if (graph.delay() == 0 && isUpdateDue(graph, step, settings.steps))
      updates.push_back(index);
    ++index;
  }
  return updates;
}

std::vector<uint32_t> LocalCloud::talliesOf(proto::Survey survey) const {
  std::vector<uint32_t> tallies;
  for (uint32_t index = 0; const proto::Graph &graph : bundle.graphs()) {
    if (graph.kind() == proto::Graph::UPDATE && graph.survey() == survey)
      tallies.push_back(index);
    ++index;
  }
  return tallies;
}

int64_t LocalCloud::lastStep() const {
  bool hasRunOut = settings.patience > 0 && standing.misses >= settings.patience;
  return hasRunOut ? std::min(standing.lastStep, settings.steps) : settings.steps;
}

bool LocalCloud::evaluatesAt(int64_t step) const {
  bool hasEval = bundle.data().has_eval() ||
                 std::ranges::any_of(bundle.further_data(), &proto::Data::has_eval);
  return hasEval &&
         (step == 0 ? settings.evalAtStart : isDue(step, settings.evalEvery, settings.steps));
}

bool LocalCloud::savesAt(int64_t step) const {
  // The last two steps wait for their own exchanges, so a site lost there undoes them.
  return isDue(step, settings.checkpointEvery, lastStep()) || mirrorsAt(step) ||
         (sitesMayLeave() && step > 0 && step == settings.steps - 2);
}

bool LocalCloud::mirrorsAt(int64_t step) const {
  return std::ranges::any_of(bundle.clouds(), &proto::Cloud::has_mirror) &&
         isDue(step, settings.mirrorEvery, lastStep());
}

std::optional<CloudId> LocalCloud::mirrorOf(CloudId cloud) const {
  if (cloud >= cloudCount() || !bundle.clouds(int(cloud)).has_mirror())
    return std::nullopt;
  return bundle.clouds(int(cloud)).mirror();
}

std::vector<RankMemory> LocalCloud::measureRanks() const {
  std::vector<RankMemory> ranks;
  for (size_t rank = 0; rank < layout.ranks(); ++rank)
    // NOLINTNEXTLINE(performance-inefficient-vector-operation): a few ranks, once.
    ranks.push_back({rank == 0 ? peakMemoryOf(*devices[0]) : cluster->peakMemoryBytes(rank),
                     variables.bytesByDevice()[layout.deviceOf(rank)] + peakPoolBytes[rank] +
                         devices[rank]->scratchBytes(),
                     variables.bytesOf(proto::Variable::OPTIMIZER_STATE, rank)});
  return ranks;
}

} // namespace neb
