#include "passes/plan/Planner.h"

#include <llvm/Support/FormatVariadic.h>

using namespace mlir;

namespace neb::plan {
namespace {

/// A codec hides its link if the strongest would save no more than this share of a step.
constexpr double kHiddenShare = 0.025;
/// It must do so on a link this many times slower than stated. TCP's headers, acknowledgements and
/// losses take their part, and a link that is nearly full turns every hitch into waiting.
constexpr double kCongestion = 2;
/// Predictions that differ by less than this count as equal, and then the plainer choice stands.
constexpr double kNoise = 0.005;
/// What a plan may give up on a fast link, in case that is slow.
constexpr double kHedge = 0.04;
/// The batchings whose cuts are refined.
constexpr size_t kLeaders = 3;
/// How many narrow points a cut may move at once, either way: about a transformer's block.
constexpr int kReach = 6;
/// Refinement stops once estimates have played this many activities, which takes a few seconds.
constexpr size_t kMostEffort = 3'000'000;

using Plan = Planner::Plan;

bool isBetter(const Plan &a, const Plan &b) { return a.outcome.beats(b.outcome, 0); }

} // namespace

Planner::Planner(Estimator &estimator, std::vector<CandidateRoute> &routes,
                 ArrayRef<Batching> batchings, ScheduleOp pins)
    : estimator(estimator), chain(estimator), routes(routes), batchings(batchings), pins(pins) {
  for (CandidateRoute &route : routes)
    chain.pinMarkedCut(route, firstCandidate());
}

SmallVector<CodecPair> Planner::codecsFor(int link) const {
  LinkOp op = estimator.topology.links[link];
  Codec forward = op.getAllCodecs()[0].getForward(), backward = op.getAllCodecs()[0].getBackward();
  SmallVector<CodecPair> pairs;
  for (const CodecPair &safe : safeCodecs()) {
    if (int bits = bitsOf(safe.forward.format);
        bits < int(op.getLeastBits()) ||
        (op.getAdapts() && !llvm::is_contained(kAdaptiveBits, bits)))
      continue;
    pairs.push_back({forward.automatic ? safe.forward : forward,
                     backward.automatic ? safe.backward : backward});
    if (!op.getBandwidth() || (!forward.automatic && !backward.automatic))
      break;
  }
  return pairs;
}

Candidate Planner::firstCandidate() const {
  Candidate candidate{.route = &routes.front(),
                      .batching = &batchings[batchings.size() / 2],
                      .schedule = ScheduleOp(pins).getKind()};
  for (int link : llvm::seq<int>(estimator.topology.links.size()))
    candidate.codecs.push_back(codecsFor(link).back());
  candidate.windows.assign(estimator.topology.devices.size(), std::numeric_limits<int64_t>::max());
  return candidate;
}

Plan Planner::estimate(Candidate candidate) {
  Outcome outcome = estimator.estimate(candidate);
  return {std::move(candidate), std::move(outcome)};
}

Plan Planner::balance(Candidate candidate) {
  candidate.cuts = chain.balance(candidate);
  return estimate(std::move(candidate));
}

SmallVector<Cuts> Planner::nearbyCuts(const Candidate &candidate, size_t cut) const {
  SmallVector<Cuts> found;
  if (!candidate.route->choices[cut].isOpen())
    return found;
  ArrayRef<int> points = chain.narrowPoints();
  int at = llvm::lower_bound(points, candidate.cuts[cut]) - points.begin();
  for (int index = std::max(0, at - kReach); index <= at + kReach && index < std::ssize(points);
       ++index) {
    Cuts cuts = candidate.cuts;
    cuts[cut] = points[index];
    closeRelays(cuts, *candidate.route, estimator.workload.order.size());
    if (cuts != candidate.cuts && llvm::is_sorted(cuts))
      found.push_back(cuts);
  }
  return found;
}

Plan Planner::refine(Plan plan) {
  for (Cuts before; before != plan.candidate.cuts;) {
    before = plan.candidate.cuts;
    for (size_t cut = before.size(); cut-- > 0 && estimator.effort() < kMostEffort;) {
      Candidate trial = plan.candidate;
      for (const Cuts &cuts : nearbyCuts(plan.candidate, cut)) {
        trial.cuts = cuts;
        if (Plan moved = estimate(trial); moved.outcome.beats(plan.outcome, kNoise / 5))
          plan = std::move(moved);
      }
    }
  }
  return plan;
}

std::vector<Plan> Planner::rankBatchings(const Candidate &start) {
  std::vector<Plan> plans;
  Candidate candidate = start;
  for (const Batching &batching : batchings) {
    candidate.batching = &batching;
    plans.push_back(balance(candidate));
  }
  llvm::stable_sort(plans, isBetter);
  for (Plan &plan : MutableArrayRef(plans).take_front(kLeaders))
    plan = refine(plan);
  llvm::stable_sort(plans, isBetter);
  otherBatchings = plans;
  // A link of unknown speed may prove slow, and smaller micro-batches hide more of it.
  auto isUnknown = [](LinkOp link) { return link.getAdapts() && !link.getBandwidth(); };
  auto finer = llvm::find_if(plans, [&](const Plan &plan) {
    return plan.candidate.batching->microBatches == 2 * plans[0].candidate.batching->microBatches;
  });
  if (llvm::any_of(estimator.topology.links, isUnknown) && finer != plans.end())
    if (Plan plan = refine(*finer); !plans[0].outcome.beats(plan.outcome, kHedge))
      return {plan};
  plans.resize(std::min(plans.size(), kLeaders));
  return plans;
}

/// Takes each link in turn from its strongest codecs to the mildest that cost almost no time.
Plan Planner::relaxCodecs(std::vector<Plan> leaders) {
  auto rankUnder = [&](double congestion) {
    for (Plan &leader : leaders) {
      leader.candidate.congestion = congestion;
      leader = estimate(leader.candidate);
    }
    llvm::stable_sort(leaders, isBetter);
  };
  rankUnder(kCongestion);
  Outcome fastest = leaders.front().outcome;
  for (int link : llvm::seq<int>(estimator.topology.links.size())) {
    SmallVector<CodecPair> ladder = codecsFor(link);
    for (const CodecPair &codecs : ArrayRef(ladder).drop_back()) {
      std::vector<Plan> milder;
      for (Plan leader : leaders) {
        leader.candidate.codecs[link] = codecs;
        milder.push_back(estimate(leader.candidate));
      }
      llvm::stable_sort(milder, isBetter);
      if (!fastest.beats(milder.front().outcome, kHiddenShare)) {
        leaders = std::move(milder);
        break;
      }
    }
  }
  rankUnder(1);
  return refine(leaders.front());
}

/// Micro-batches in flight take memory. Half as many again as the prediction needs allow for
/// jitter.
Plan Planner::narrowWindows(Plan plan) {
  if (plan.candidate.schedule != ScheduleKind::Auto)
    return plan;
  auto widen = [](int64_t window) { return window + (window + 1) / 2; };
  Candidate needed = plan.candidate;
  auto narrow = [&](size_t first, size_t count) {
    Candidate trial = needed;
    MutableArrayRef<int64_t> windows = MutableArrayRef(trial.windows).slice(first, count);
    int64_t widest = std::min(
        windows[0], *llvm::max_element(ArrayRef(plan.outcome.inFlight).slice(first, count)));
    for (int64_t window = count > 1 ? 2 : 1; window < widest; window = widen(window)) {
      llvm::fill(windows, window);
      if (!plan.outcome.beats(estimator.estimate(trial), kNoise)) {
        needed = trial;
        return;
      }
    }
  };
  // All together, and then each alone: a later device's micro-batches come back sooner.
  narrow(0, needed.windows.size());
  for (size_t device = needed.windows.size(); device-- > 1 && estimator.effort() < 2 * kMostEffort;)
    narrow(device, 1);
  // A link that adapts may turn out slower and longer than it was planned for.
  bool mayLag =
      llvm::any_of(estimator.topology.links, [](LinkOp link) { return link.getAdapts(); });
  for (int64_t &window : needed.windows)
    window = widen(std::min(window, needed.batching->microBatches)) * (mayLag ? 2 : 1);
  Plan narrowed = estimate(needed);
  return plan.outcome.beats(narrowed.outcome, kNoise) ? plan : narrowed;
}

Plan Planner::choose() {
  Candidate start = firstCandidate();
  std::optional<Plan> best;
  for (const CandidateRoute &route : routes) {
    start.route = &route;
    otherRoutes.push_back(routes.size() > 1 ? refine(balance(start)) : Plan{start});
    if (!best || otherRoutes.back().outcome.beats(best->outcome, kNoise))
      best = otherRoutes.back();
  }
  return narrowWindows(relaxCodecs(rankBatchings(best->candidate)));
}

void Planner::note(StringRef topic, const std::string &choice, const Plan &other,
                   const Plan &chosen, StringRef otherwise) {
  const Outcome &outcome = other.outcome;
  double slowdown = outcome.seconds / chosen.outcome.seconds;
  StringRef drawback = outcome.faults > chosen.outcome.faults ? outcome.fault : otherwise;
  if (auto ops = OpBuilder::atBlockEnd(pins->getBlock()); std::isfinite(slowdown))
    AlternativeOp::create(ops, pins.getLoc(), topic, choice, slowdown,
                          std::llround(outcome.missingBytes), slowdown < 1 ? drawback : "");
}

void Planner::compareBatchings(const Plan &chosen) {
  std::ranges::sort(otherBatchings, {}, [](const Plan &plan) { return plan.candidate.batching; });
  for (Plan other : otherBatchings) {
    if (other.candidate.batching == chosen.candidate.batching)
      continue;
    other.candidate.codecs = chosen.candidate.codecs;
    note("micro_batches", std::to_string(other.candidate.batching->microBatches),
         estimate(other.candidate), chosen);
  }
}

/// The best move of each cut, to either side.
void Planner::compareCuts(const Plan &chosen) {
  const Candidate &taken = chosen.candidate;
  for (size_t cut = 0; cut < taken.cuts.size() && estimator.effort() < kMostEffort; ++cut) {
    std::array<std::optional<Plan>, 2> sides;
    Candidate trial = taken;
    for (const Cuts &cuts : nearbyCuts(taken, cut)) {
      trial.cuts = cuts;
      std::optional<Plan> &side = sides[cuts[cut] > taken.cuts[cut]];
      Plan moved = estimate(trial);
      if (moved.outcome.faults <= chosen.outcome.faults && (!side || isBetter(moved, *side)))
        side = moved;
    }
    for (const std::optional<Plan> &side : sides)
      if (side)
        note("cut",
             llvm::formatv(
                 "{0} from {1}", DeviceOp(taken.route->stops[cut + 1]).getName(),
                 VariableOp(estimator.workload.order[side->candidate.cuts[cut]]).getName()),
             *side, chosen);
  }
}

void Planner::compareOthers(const Plan &chosen) {
  if (chosen.candidate.route->size() == 1)
    return;
  compareCuts(chosen);
  Candidate open = chosen.candidate;
  open.windows = firstCandidate().windows;

  for (auto [index, op] : llvm::enumerate(estimator.topology.links)) {
    Candidate trial = open;
    for (const CodecPair &codecs : codecsFor(index)) {
      trial.codecs[index] = codecs;
      if (estimator.effort() < 3 * kMostEffort && (codecs.forward != open.codecs[index].forward ||
                                                   codecs.backward != open.codecs[index].backward))
        note("codecs",
             llvm::formatv("{0} / {1} on {2} - {3}", codecs.forward.str(), codecs.backward.str(),
                           LinkOp(op).getFirst(), LinkOp(op).getSecond()),
             estimate(trial), chosen,
             estimateRatio(codecs.forward) < estimateRatio(open.codecs[index].forward)
                 ? "it loses more precision for little gain"
                 : "it would fall behind if the link slowed");
    }
  }
  for (uint32_t kind = 0; kind <= getMaxEnumValForScheduleKind(); ++kind) {
    Candidate trial = open;
    trial.schedule = static_cast<ScheduleKind>(kind);
    if (trial.schedule != open.schedule)
      note("schedule", nameOf(trial.schedule).str(), estimate(trial), chosen,
           "plan.schedule decides");
  }
  // Routes were compared before anything else was chosen.
  const Plan &same = otherRoutes[open.route - routes.data()];
  for (const Plan &other : otherRoutes)
    if (&other != &same)
      note("route", other.candidate.route->describe(), other, same);
  for (const CandidateRoute &route :
       proposeShorterRoutes(*open.route, estimator.topology, estimator.workload)) {
    Candidate trial = open;
    trial.route = &route;
    note(kFewerClouds, route.describe(), refine(balance(trial)), chosen,
         "the job lists more clouds");
  }
}

} // namespace neb::plan
