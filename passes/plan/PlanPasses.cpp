// The two passes that run the planner: they read its problem from the IR and write its answer.

#include "passes/Passes.h"
#include "passes/plan/Planner.h"
#include "passes/plan/Simulation.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_CHOOSEMICROBATCHESPASS
#define GEN_PASS_DEF_PLANPASS
#include "passes/Passes.h.inc"

namespace {

using namespace plan;

double tokensOf(GraphOp graph) {
  SmallVector<int64_t> sizes;
  if (DictionaryAttr lengths = graph.getLengthsAttr())
    for (NamedAttribute axis : lengths)
      sizes.push_back(cast<IntegerAttr>(axis.getValue()).getInt());
  return countTokens(graph.getRows(), sizes);
}

/// `tokens` and `shares` are by bucket, and `measured` is the graph whose costs are known.
Batching makeBatching(int64_t microBatches, ArrayRef<double> tokens, ArrayRef<double> shares,
                      GraphOp measured) {
  Batching batching{microBatches};
  for (auto [size, count] : llvm::zip(tokens, apportion(shares, microBatches)))
    batching.buckets.push_back({size / tokensOf(measured), count});
  std::ranges::stable_sort(batching.buckets, std::greater(), &Batching::Bucket::scale);
  return batching;
}

Batching batchingOfGraphs(ScheduleOp schedule, ArrayRef<GraphOp> graphs) {
  return makeBatching(schedule.getMicroBatches(), llvm::map_to_vector(graphs, tokensOf),
                      sharesOf(graphs), graphs.back());
}

/// A module's planning problem. It adds the route and the schedule if there are none.
class Problem {
public:
  explicit Problem(ModuleOp module)
      : module(module), topology(module), graphs(graphsOf(module, GraphMode::Train)) {}

  LogicalResult read() {
    auto owners = llvm::filter_to_vector(
        topology.devices, [](DeviceOp device) { return device.getAccess() == DataAccess::Owner; });
    if (owners.size() != 1 || graphs.empty())
      return emitError(module.getLoc(),
                       "a plan needs a training graph, and one cloud that owns the data");
    OpBuilder ops(owners.front());
    if (pinnedRoute = findOp<RouteOp>(module); !pinnedRoute)
      pinnedRoute = RouteOp::create(ops, owners.front().getLoc(), ArrayAttr(), ArrayAttr());
    if (schedule = findOp<ScheduleOp>(module); !schedule)
      schedule =
          ScheduleOp::create(ops, module.getLoc(), 1, ScheduleKind::Auto, nullptr, nullptr, 0);

    FailureOr<std::unique_ptr<Workload>> measured = Workload::of(graphs.back(), topology);
    if (failed(measured))
      return failure();
    workload = std::move(*measured);
    FailureOr<std::vector<CandidateRoute>> proposed =
        proposeRoutes(pinnedRoute, topology, *workload);
    if (failed(proposed))
      return failure();
    routes = std::move(*proposed);
    estimator.emplace(topology, *workload, schedule);
    return success();
  }

  void record(const Planner::Plan &plan) {
    const auto &[candidate, outcome] = plan;
    recordRoute(*candidate.route, candidate.cuts);
    for (auto [link, codecs] : llvm::zip(topology.links, candidate.codecs))
      recordCodecs(link, codecs);

    for (auto [index, device] : llvm::enumerate(topology.devices)) {
      device.setInFlight(outcome.inFlight[index]);
      device.setRecompute(outcome.recomputes[index]);
      device.setSearchedBytes(std::llround(outcome.footprints[index].fixedBytes));
      device.setSearchedBytesInFlight(std::llround(outcome.footprints[index].bytesPerMicroBatch));
    }
  }

  ModuleOp module;
  Topology topology;
  SmallVector<GraphOp> graphs;
  RouteOp pinnedRoute;
  ScheduleOp schedule;
  std::unique_ptr<Workload> workload;
  std::vector<CandidateRoute> routes;
  std::optional<Estimator> estimator;

private:
  void recordRoute(const CandidateRoute &route, const Cuts &cuts) {
    SmallVector<StringRef> names;
    for (auto [i, cut] : llvm::enumerate(cuts)) {
      bool empty = cut == (i + 1 < cuts.size() ? cuts[i + 1] : std::ssize(workload->order));
      names.push_back(empty ? "" : VariableOp(workload->order[cut]).getName());
    }
    mlir::Builder attributes(pinnedRoute);
    pinnedRoute.setCutsAttr(attributes.getStrArrayAttr(names));
    pinnedRoute.setDevicesAttr(attributes.getArrayAttr(llvm::map_to_vector(
        route.stops, [](DeviceOp device) -> Attribute { return FlatSymbolRefAttr::get(device); })));
  }

  /// A later phase's `auto` follows the link's. After a pinned codec it is left for `neb-compress`.
  static void recordCodecs(LinkOp link, const CodecPair &codecs) {
    SmallVector<CodecsAttr> all = link.getAllCodecs();
    CodecsAttr first = all.front();
    for (CodecsAttr &phase : all) {
      auto settle = [&](Codec own, Codec links, Codec chosen) {
        return own.automatic && links.automatic ? chosen : own;
      };
      phase = CodecsAttr::get(
          link.getContext(), settle(phase.getForward(), first.getForward(), codecs.forward),
          settle(phase.getBackward(), first.getBackward(), codecs.backward), phase.getFromStep());
    }
    link.setAllCodecs(all);
  }
};

struct ChooseMicroBatches : impl::ChooseMicroBatchesPassBase<ChooseMicroBatches> {
  void getDependentDialects(DialectRegistry &registry) const override {
    createDifferentiatePass()->getDependentDialects(registry);
  }

  void runOnOperation() override {
    Problem problem(getOperation());
    if (failed(problem.read()))
      return signalPassFailure();
    ScheduleOp schedule = problem.schedule;
    std::vector<Batching> batchings;
    for (BatchingOp offer : llvm::make_early_inc_range(problem.module.getOps<BatchingOp>())) {
      // A survey of the whole batch is about a third more work, and one micro-batch needs none.
      SmallVector<double> tokens(offer.getTokens());
      if (offer.getMicroBatches() > 1 && !problem.graphs.back().getOps<WholeBatchOp>().empty())
        llvm::for_each(tokens, [](double &count) { count *= 4.0 / 3; });
      batchings.push_back(
          makeBatching(offer.getMicroBatches(), tokens, offer.getShares(), problem.graphs.back()));
      offer.erase();
    }
    if (batchings.empty())
      return;
    Planner planner(*problem.estimator, problem.routes, batchings, schedule);
    Planner::Plan plan = planner.choose();
    schedule.setMicroBatches(plan.candidate.batching->microBatches);
    planner.compareBatchings(plan);
  }
};

struct MakePlan : impl::PlanPassBase<MakePlan> {
  void getDependentDialects(DialectRegistry &registry) const override {
    createDifferentiatePass()->getDependentDialects(registry);
  }

  void runOnOperation() override {
    Problem problem(getOperation());
    if (failed(problem.read()))
      return signalPassFailure();
    Batching batching = batchingOfGraphs(problem.schedule, problem.graphs);
    Planner planner(*problem.estimator, problem.routes, batching, problem.schedule);
    Planner::Plan plan = planner.choose();
    if (failed(checkCuts(problem.pinnedRoute, *plan.candidate.route, plan.candidate.cuts,
                         *problem.workload, /*fits=*/plan.outcome.missingBytes <= 0)))
      return signalPassFailure();
    planner.compareOthers(plan);
    problem.record(plan);
  }
};

} // namespace
} // namespace neb
