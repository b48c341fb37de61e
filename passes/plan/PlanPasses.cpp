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

FailureOr<std::vector<Batching>> readBatchings(ScheduleOp schedule, GraphOp measured) {
  std::vector<Batching> batchings;
  auto list = schedule->getAttrOfType<ArrayAttr>(kBatchingsAttr);
  for (Attribute attribute : list ? list.getValue() : ArrayRef<Attribute>()) {
    auto entry = dyn_cast<DictionaryAttr>(attribute);
    auto count = entry ? entry.getAs<IntegerAttr>("micro_batches") : IntegerAttr();
    if (!count || count.getInt() < 1)
      break;
    auto tokens = entry.getAs<DenseF64ArrayAttr>("tokens");
    auto shares = entry.getAs<DenseF64ArrayAttr>("shares");
    if (tokens && shares && !tokens.empty() && tokens.size() == shares.size())
      batchings.push_back(makeBatching(count.getInt(), tokens, shares, measured));
  }
  if (batchings.empty() || batchings.size() != list.size())
    return schedule.emitOpError() << "needs " << kBatchingsAttr << ", a list of dictionaries of "
                                  << "micro_batches, tokens and shares";
  return batchings;
}

/// A module's planning problem. It adds the route and the schedule if there are none.
class Problem {
public:
  explicit Problem(ModuleOp module)
      : module(module), topology(module), graphs(graphsOf(module, GraphMode::Train)) {}

  LogicalResult read() {
    auto owners = llvm::filter_to_vector(
        topology.clouds, [](CloudOp cloud) { return cloud.getAccess() == DataAccess::Owner; });
    if (owners.size() != 1 || graphs.empty())
      return emitError(module.getLoc(),
                       "a plan needs a training graph, and one cloud that owns the data");
    OpBuilder ops(owners.front());
    if (route = findOp<RouteOp>(module); !route)
      route = RouteOp::create(ops, owners.front().getLoc(), ArrayAttr(), ArrayAttr());
    if (schedule = findOp<ScheduleOp>(module); !schedule)
      schedule = ScheduleOp::create(ops, module.getLoc(), 1, ScheduleKind::Auto, nullptr, nullptr);

    FailureOr<std::unique_ptr<Workload>> measured = Workload::of(graphs.back());
    if (failed(measured))
      return failure();
    workload = std::move(*measured);
    FailureOr<std::vector<Tour>> proposed = proposeTours(route, topology, *workload);
    if (failed(proposed))
      return failure();
    tours = std::move(*proposed);
    estimator.emplace(topology, *workload, schedule);
    return success();
  }

  void record(const Planner::Plan &plan) {
    const auto &[candidate, outcome] = plan;
    recordRoute(*candidate.tour, candidate.cuts);
    for (auto [link, codecs] : llvm::zip(topology.links, candidate.codecs))
      recordCodecs(link, codecs);
    for (auto [cloud, inFlight, recomputes] :
         llvm::zip(topology.clouds, outcome.inFlight, outcome.recomputes)) {
      cloud.setInFlight(inFlight);
      cloud.setRecompute(recomputes);
    }
  }

  ModuleOp module;
  Topology topology;
  SmallVector<GraphOp> graphs;
  RouteOp route;
  ScheduleOp schedule;
  std::unique_ptr<Workload> workload;
  std::vector<Tour> tours;
  std::optional<Estimator> estimator;

private:
  void recordRoute(const Tour &tour, const Cuts &cuts) {
    SmallVector<StringRef> names;
    for (auto [i, cut] : llvm::enumerate(cuts)) {
      bool empty = cut == (i + 1 < cuts.size() ? cuts[i + 1] : std::ssize(workload->order));
      names.push_back(empty ? "" : VariableOp(workload->order[cut]).getName());
    }
    mlir::Builder attributes(route);
    route.setCutsAttr(attributes.getStrArrayAttr(names));
    route.setCloudsAttr(attributes.getArrayAttr(llvm::map_to_vector(
        tour.route, [](CloudOp cloud) -> Attribute { return FlatSymbolRefAttr::get(cloud); })));
  }

  /// A later phase's `auto` follows the link's. After a pinned codec it is left for `neb-compress`.
  static void recordCodecs(LinkOp link, const CodecPair &codecs) {
    mlir::Builder attributes(link);
    auto settle = [&](Attribute phase) -> Attribute {
      NamedAttrList entries(cast<DictionaryAttr>(phase));
      for (auto [name, codec] :
           {std::pair("forward", codecs.forward), {"backward", codecs.backward}})
        if (Attribute open = attributes.getStringAttr("auto");
            entries.get(name) == open && *link->getInherentAttr(name) == open)
          entries.set(name, attributes.getStringAttr(codec.str()));
      return entries.getDictionary(link.getContext());
    };
    if (ArrayAttr phases = link.getPhasesAttr())
      link.setPhasesAttr(attributes.getArrayAttr(llvm::map_to_vector(phases, settle)));
    link.setForward(codecs.forward.str());
    link.setBackward(codecs.backward.str());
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
    FailureOr<std::vector<Batching>> batchings = readBatchings(schedule, problem.graphs.back());
    if (failed(batchings))
      return signalPassFailure();
    Planner planner(*problem.estimator, problem.tours, *batchings, schedule);
    Planner::Plan plan = planner.choose();
    schedule.setMicroBatches(plan.candidate.batching->microBatches);
    schedule->removeAttr(kBatchingsAttr);
    addAlternatives(schedule, planner.compareBatchings(plan));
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
    Planner planner(*problem.estimator, problem.tours, batching, problem.schedule);
    Planner::Plan plan = planner.choose();
    if (failed(
            checkCuts(problem.route, *plan.candidate.tour, plan.candidate.cuts, *problem.workload)))
      return signalPassFailure();
    addAlternatives(problem.schedule, planner.compareOthers(plan));
    problem.record(plan);
  }
};

} // namespace
} // namespace neb
