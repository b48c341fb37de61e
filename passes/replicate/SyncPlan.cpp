#include "passes/replicate/SyncPlan.h"

#include "passes/Cost.h"
#include "passes/compress/Codecs.h"
#include "passes/replicate/SplitStage.h"
#include "passes/replicate/SumOverSites.h"

#include <cmath>

using namespace mlir;

namespace neb {
namespace {

/// A sync that costs less than this share of its period is not worth hiding.
constexpr double kNegligibleShare = 0.02;
/// The links are to be busy for at most this share of the time.
constexpr double kMostBusyShare = 0.5;
/// More fragments would add little, since the largest weight is one.
constexpr int64_t kMostFragments = 10;

/// What `auto` chooses from. By the runs of `docs/reference/benchmarks.md`, sparser codecs cost a
/// fine-tune quality, and any sparse one a run from scratch.
SmallVector<Codec> ladderOf(LinkOp link) {
  SmallVector<Codec> ladder = {{.format = NumberFormat::Int8},
                               {.format = formatWithBits(int(link.getLeastBits()))}};
  if (link.getLeastBits() < kLeastBitsFromScratch)
    ladder.push_back({Reduction::TopK, 1.0 / 8, NumberFormat::Int4});
  return ladder;
}

/// The computing of the busiest device in a step.
double estimateStepSeconds(ModuleOp module) {
  llvm::StringMap<double> seconds;
  for (ScheduleOp schedule : module.getOps<ScheduleOp>())
    for (GraphOp graph : graphsOf(module, GraphMode::Train))
      if (graph.getData() == schedule.getData() && graph.getFirstStep() == 0)
        for (StageOp stage : graph.getOps<StageOp>())
          seconds[stage.getDevice()] +=
              estimateSeconds(stage) * schedule.getMicroBatches() / replicasOf(stage) *
              (graph.getShare() ? graph.getShareAttr().getValueAsDouble() : 1);
  double most = 1e-6;
  for (const auto &[device, own] : seconds)
    most = std::max(most, own);
  return most;
}

/// The largest first, each to the fragment that has least.
std::vector<std::vector<size_t>> dealFragments(ArrayRef<int64_t> sizes, size_t count) {
  auto order = llvm::to_vector(llvm::seq(sizes.size()));
  llvm::stable_sort(order, [&](size_t a, size_t b) { return sizes[a] > sizes[b]; });
  std::vector<std::vector<size_t>> fragments(count);
  std::vector<int64_t> filled(count);
  for (size_t weight : order) {
    size_t least = llvm::min_element(filled) - filled.begin();
    fragments[least].push_back(weight);
    filled[least] += sizes[weight];
  }
  for (std::vector<size_t> &fragment : fragments)
    llvm::sort(fragment);
  return fragments;
}

class SyncPlanner {
public:
  SyncPlanner(ExchangeOp request, ArrayRef<int64_t> sizes, size_t sites)
      : request(request), module(request.getParentOp()), sizes(sizes), sites(sites),
        period(request.getSyncEvery()), stepSeconds(estimateStepSeconds(module)) {
    auto siteNamed = [&](StringRef cloud) { return siteOf(module.lookupSymbol<DeviceOp>(cloud)); };
    for (LinkOp link : module.getOps<LinkOp>())
      if (siteNamed(link.getFirst()) != siteNamed(link.getSecond()))
        links.push_back(link);
  }

  SyncPlan run() {
    SyncPlan plan{settleAllCodecs()};
    const Codec &codec = plan.codecs.at(0);
    bool hides = period > 1 &&
                 secondsFor(llvm::sum_of(sizes), codec) + roundTrips() >
                     kNegligibleShare * period * stepSeconds &&
                 llvm::any_of(links, [](LinkOp link) { return link.getBandwidth().has_value(); });
    int64_t count = request.getFragments().value_or(hides ? std::min(period, kMostFragments) : 1);
    plan.fragments = dealFragments(sizes, std::min<size_t>(count, sizes.size()));

    int64_t largest = 0;
    for (const std::vector<size_t> &fragment : plan.fragments)
      largest = std::max(
          largest, llvm::sum_of(llvm::map_range(fragment, [&](size_t i) { return sizes[i]; })));
    // A site may lag by as long as a fragment takes, since the rounds' announcements wait behind
    // it.
    double steps = std::ceil((2 * secondsFor(largest, codec) + roundTrips()) / stepSeconds);
    // Without a delay, a site that is lost in a sync would undo all since the last checkpoint.
    int64_t least = period > 1 && request.getSitesMayLeave(), most = hides ? period / 2 : least;
    plan.delay = request.getDelay().value_or(std::min<double>(steps, most));
    request.setFragments(plan.fragments.size());
    request.setDelay(plan.delay);
    return plan;
  }

private:
  /// How long a site takes to send so many values, over the slowest link that states its bandwidth.
  double secondsFor(int64_t values, const Codec &codec) const {
    double bits = 32.0 * values * estimateRatio(codec) * countCopiesSent(sites), most = 0;
    for (LinkOp link : links)
      most = std::max(most, bits / link.getBandwidth().value_or(HUGE_VAL));
    return most;
  }

  double roundTrips() const {
    double most = 0;
    for (LinkOp link : links)
      most = std::max(most, link.getRtt().value_or(0));
    return 2 * most;
  }

  /// Only sites that sync now and then go beyond `int8`, and only as far as they must.
  Codec chooseCodec(LinkOp link, int64_t step) const {
    Codec codec = codecOf(link, Phase::WeightGradient, step);
    auto all = link.getAllCodecs();
    auto phase =
        llvm::find_if(llvm::reverse(all), [&](CodecsAttr it) { return it.getFromStep() <= step; });
    if (period == 1 || !phase->getBackward().automatic || codec.isNone())
      return codec;
    for (const Codec &rung : ladderOf(link))
      if (secondsFor(llvm::sum_of(sizes), rung) <= kMostBusyShare * period * stepSeconds)
        return rung;
    return ladderOf(link).back();
  }

  /// A term is compressed once for all links, so they take the codec that sends least.
  std::map<int64_t, Codec> settleAllCodecs() const {
    std::map<int64_t, Codec> codecs{{0, {}}};
    for (LinkOp link : links)
      for (CodecsAttr phase : link.getAllCodecs())
        codecs[phase.getFromStep()];
    for (auto &[step, least] : codecs)
      for (LinkOp link : links)
        if (Codec codec = chooseCodec(link, step);
            estimateRatio(codec) < estimateRatio(least) || least.isNone())
          least = codec;
    for (LinkOp link : links)
      settleCodecs(link, [&](Phase phase, int64_t step) {
        return phase == Phase::Forward ? Codec() : codecs[step];
      });
    return codecs;
  }

  ExchangeOp request;
  ModuleOp module;
  ArrayRef<int64_t> sizes;
  size_t sites;
  int64_t period;
  double stepSeconds;
  SmallVector<LinkOp> links; ///< Between sites.
};

} // namespace

StringRef siteOf(DeviceOp device) {
  auto cloud = device.getParentOp().lookupSymbol<DeviceOp>(device.getCloudName());
  return cloud.getSite().empty() ? cloud.getName() : cloud.getSite();
}

SyncPlan planSync(ExchangeOp request, ArrayRef<int64_t> sizes, size_t sites) {
  return SyncPlanner(request, sizes, sites).run();
}

} // namespace neb
