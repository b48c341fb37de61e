// Holds the planner's simulation to the engine. Each seed draws a job, its stages' times and its
// links; the engine runs it in virtual time, and `plan::simulate` must foresee how long a step
// takes.
#include "passes/plan/Simulation.h"
#include "test/sim/Simulator.h"
#include "test/sim/ToyGraphs.h"

#include <gtest/gtest.h>

#include <cmath>
#include <deque>
#include <fstream>
#include <numeric>

namespace neb::sim {
namespace {

using proto::Graph;

constexpr Seconds kCopyTime{1.3e-3};
/// Most agree to 0.1%. But credit gives steps long cycles, and a few bytes can decide a race.
constexpr double kTolerance = 0.03;
/// What the wire adds to each message, and to each of its tensors.
constexpr double kMessageBytes = 18, kTensorBytes = 8;

/// Turns one graph of all bundles into a flow, as the compiler does with its IR.
class FlowBuilder {
public:
  FlowBuilder(const ToyJob &job, std::span<const int> firstDevices, int graph)
      : job(job), firstDevices(firstDevices), graph(graph) {
    CloudId owner = dataSet(job.bundles[0], part(0).data()).owner();
    for (CloudId offset = 0; offset < job.bundles.size(); ++offset)
      for (CloudId cloud = (owner + offset) % job.bundles.size();
           const proto::Stage &stage : part(cloud).stages())
        add(cloud, stage);
  }

  plan::Flow flow;

private:
  const Graph &part(CloudId cloud) const { return job.bundles[cloud].graphs(graph); }

  int add(CloudId cloud, const proto::Stage &stage) {
    if (stages.contains(&stage))
      return stages[&stage];
    std::set<int> needs;
    for (uint32_t operand : stage.operands())
      if (std::optional<int> source = sourceOf(cloud, operand))
        needs.insert(*source);
    plan::Activity activity{.needs = {needs.begin(), needs.end()}};
    if (stage.has_copies_from()) {
      activity.lane = 0;
      activity.seconds = kCopyTime.count();
    } else {
      activity.device = firstDevices[cloud] + stage.device();
      activity.seconds = stage.predicted_seconds();
      activity.priority = stage.priority();
      activity.yields = stage.yields();
    }
    flow.push_back(activity);
    return stages[&stage] = int(flow.size()) - 1;
  }

  std::optional<int> sourceOf(CloudId cloud, uint32_t value) {
    for (const proto::Stage &stage : part(cloud).stages())
      if (std::ranges::count(stage.results(), value) > 0)
        return add(cloud, stage);
    for (const proto::Transfer &receive : part(cloud).receives())
      for (const proto::Transfer &send : part(receive.peer()).sends())
        if (receive.value() == value && send.id() == receive.id())
          return addToMessage(receive.peer(), cloud, send.value());
    return std::nullopt;
  }

  int addToMessage(CloudId from, CloudId to, uint32_t value) {
    const proto::Link &link = *findLink(job.bundles[0], from, to);
    auto secondsFor = [&](double bytes) {
      return link.bits_per_second() > 0 ? 8 * bytes / link.bits_per_second() : 0;
    };
    int source = *sourceOf(from, value);
    auto [message, isNew] = messages.try_emplace({source, to}, flow.size());
    if (isNew)
      flow.push_back({.lane = from * job.bundles.size() + to,
                      .seconds = secondsFor(kMessageBytes),
                      .latency = link.rtt_seconds() / 2,
                      .needs = {source}});
    flow[message->second].seconds +=
        secondsFor(kTensorBytes + double(toSpec(part(from).values(int(value))).bytes()));
    return message->second;
  }

  const ToyJob &job;
  std::span<const int> firstDevices;
  int graph;
  std::map<const proto::Stage *, int> stages;
  std::map<std::pair<int, CloudId>, int> messages;
};

double predict(const ToyJob &job) {
  plan::Step step;
  std::vector<int> firstDevices;
  for (const proto::Bundle &bundle : job.bundles) {
    firstDevices.push_back(int(step.devices.size()));
    Program program(bundle);
    for (size_t inFlight : program.inFlight)
      step.devices.push_back(
          {firstDevices.back(), int64_t(program.layout.replicas), int64_t(inFlight)});
  }
  std::deque<plan::Flow> flows;
  for (const Graph &graph : job.bundles[0].graphs()) {
    const plan::Flow *flow =
        &flows.emplace_back(FlowBuilder(job, firstDevices, int(flows.size())).flow);
    if (graph.kind() == Graph::UPDATE)
      step.updates.push_back(flow);
    else
      step.microBatches.emplace_back(dataSet(job.bundles[0], graph.data()).batch_size(), flow);
  }
  return plan::simulate(step);
}

/// The mean over the later two thirds of the steps, in the slowest cloud.
double measure(ToyJob &job) {
  Simulator world(job, /*seed=*/1);
  world.copyTime = kCopyTime;
  world.startAll();
  EXPECT_TRUE(world.runToEnd());
  double slowest = 0;
  for (CloudId cloud = 0; cloud < job.bundles.size(); ++cloud) {
    EXPECT_TRUE(*world.exits[cloud]) << world.exits[cloud]->error().message;
    std::ifstream stream(job.runFolder(cloud) / "metrics.jsonl");
    std::vector<double> seconds;
    for (std::string line; std::getline(stream, line);)
      seconds.push_back(std::stod(line.substr(line.find("\"seconds\":") + 10)));
    std::span later = std::span(seconds).subspan(seconds.size() / 3);
    slowest = std::max(slowest, std::reduce(later.begin(), later.end()) / double(later.size()));
  }
  return slowest;
}

/// A toy job without its graphs, whose steps are all alike.
struct Trial {
  Trial(uint64_t seed, int fewestClouds, Shape shape, int fewestRows, int mostRows)
      : dice(~seed), job(seed, dice.between(fewestClouds, 4), shape) {
    job.settings = {.steps = 9, .checkpointEvery = 0};
    for (proto::Bundle &bundle : job.bundles) {
      bundle.clear_graphs();
      bundle.mutable_variables()->DeleteSubrange(kFirstAccumulator,
                                                 bundle.variables_size() - int(kFirstAccumulator));
    }
    for (size_t data = 0; data < dataSetCount(job.bundles[0]); ++data)
      job.resize(data, dice.between(fewestRows, mostRows));
  }

  double anyMagnitude(double least, double most) {
    return least * std::pow(most / least, dice.fraction());
  }

  /// Stages take some 10 ms. An activation takes from 1 to 40 ms of a link that `isLimited`.
  void drawLinks(bool isLimited, double leastRoundTrip, double mostRoundTrip) {
    for (proto::Link &link : *job.bundles[0].mutable_links()) {
      link.set_bits_per_second(isLimited ? anyMagnitude(2e5, 8e6) : 0);
      link.set_rtt_seconds(anyMagnitude(leastRoundTrip, mostRoundTrip));
    }
  }

  /// From the data's owner along links, through each device of the clouds on the way.
  std::vector<Place> drawRoute(int mostDevices, int mostReplicas, int leastWindow, int mostWindow) {
    for (proto::Bundle &bundle : job.bundles) {
      bundle.set_replicas(dice.between(1, mostReplicas));
      for (int devices = dice.between(1, mostDevices); devices > 0; --devices)
        bundle.add_in_flight_by_device(dice.between(leastWindow, mostWindow));
    }
    std::vector<Place> route;
    CloudId cloud = job.owner();
    for (size_t visit = 0; visit < job.bundles.size(); ++visit) {
      for (int device = 0; device < job.bundles[cloud].in_flight_by_device_size(); ++device)
        route.push_back({cloud, uint32_t(device)});
      if (std::vector<CloudId> near = peersOf(job.bundles[cloud]); !near.empty())
        cloud = near[dice.between(0, int(near.size()) - 1)];
    }
    return route;
  }

  void expectAgreement() {
    for (proto::Bundle &bundle : job.bundles) {
      for (Graph &graph : *bundle.mutable_graphs())
        for (proto::Stage &stage : *graph.mutable_stages())
          stage.set_predicted_seconds(anyMagnitude(3e-3, 3e-2));
      must(checkBundle(bundle));
    }
    EXPECT_NEAR(predict(job) / measure(job), 1, kTolerance);
  }

  Dice dice;
  ToyJob job;
};

void forSeeds(int count, const std::function<void(uint64_t)> &check) {
  for (int seed = 0; seed < count; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    check(seed);
  }
}

TEST(Prediction, OfAnyGraph) {
  forSeeds(20, [](uint64_t seed) {
    Trial trial(seed, 1, Shape::Pipeline, 1, 10);
    trial.drawLinks(/*isLimited=*/false, 1e-3, 0.3);
    addBatchGraph(trial.job.bundles, seed, {Graph::TRAIN, 0, 1, kWidth});
    addUpdateGraph(trial.job.bundles, /*exchangesNorms=*/true);
    trial.expectAgreement();
  });
}

TEST(Prediction, OfPipelinesWithDevicesAndReplicas) {
  forSeeds(30, [](uint64_t seed) {
    Trial trial(seed, 1, Shape::Pipeline, 1, 12);
    trial.drawLinks(/*isLimited=*/true, 1e-3, 0.3);
    bool isGPipe = seed % 4 == 0; // Its windows hold a whole step.
    std::vector<Place> route = trial.drawRoute(1 + int(seed % 3), 1 + int(seed % 5 / 2),
                                               isGPipe ? 12 : 1, isGPipe ? 12 : 6);
    addPipelineGraph(trial.job.bundles, 0, route,
                     isGPipe ? Schedule::GPipe : Schedule::DeferredWeights);
    addUpdateGraph(trial.job.bundles, /*exchangesNorms=*/true);
    trial.expectAgreement();
  });
}

/// The first cloud has room for all micro-batches, but the others give it credit for 32.
TEST(Prediction, OfAPipelineThatLacksCredit) {
  forSeeds(3, [](uint64_t seed) {
    Trial trial(seed, 2, Shape::Pipeline, 40, 60);
    trial.job.settings.steps = 40;
    trial.drawLinks(/*isLimited=*/true, 1, 3);
    std::vector<Place> route = trial.drawRoute(1, 1, 2, 8);
    trial.job.bundles[trial.job.owner()].set_in_flight_by_device(0, 60);
    addPipelineGraph(trial.job.bundles, 0, std::span(route).first(2), Schedule::DeferredWeights);
    addUpdateGraph(trial.job.bundles, /*exchangesNorms=*/true);
    trial.expectAgreement();
  });
}

TEST(Prediction, OfDataParallelism) {
  forSeeds(15, [](uint64_t seed) {
    Trial trial(seed, 2, Shape::DataParallel, 1, 4);
    trial.drawLinks(/*isLimited=*/true, 1e-3, 0.3);
    for (CloudId cloud = 0; cloud < trial.job.bundles.size(); ++cloud)
      addPipelineGraph(trial.job.bundles, cloud, std::vector<Place>{{cloud}},
                       Schedule::DeferredWeights);
    addExchangeGraph(trial.job.bundles, std::vector(4, kActivationSpec));
    addUpdateGraph(trial.job.bundles, /*exchangesNorms=*/false);
    trial.expectAgreement();
  });
}

TEST(Prediction, OfStreams) {
  forSeeds(12, [](uint64_t seed) {
    Trial trial(seed, 2, Shape::Streams, 1, 6);
    trial.job.settings.steps = 150;
    trial.drawLinks(/*isLimited=*/true, 1e-2, 2);
    std::vector<proto::Bundle> &bundles = trial.job.bundles;
    for (size_t data = 0; data < dataSetCount(bundles[0]); ++data)
      addPipelineGraph(bundles, data, std::vector<Place>{{dataSet(bundles[0], data).owner()}, {0}},
                       Schedule::ForwardOnly);
    for (CloudId cloud = 0; cloud < bundles.size(); ++cloud)
      addOwnUpdateGraph(bundles, cloud);
    trial.expectAgreement();
  });
}

TEST(Prediction, LetsAMessageWithoutALaneJoinSeveralClouds) {
  plan::Flow update = {{.device = 0, .seconds = 1},
                       {.device = 1, .seconds = 3},
                       {.seconds = 0.5, .latency = 0.25, .needs = {0, 1}},
                       {.device = 0, .seconds = 2, .needs = {2}},
                       {.device = 1, .seconds = 2, .needs = {2}}};
  // The third device has no part.
  EXPECT_DOUBLE_EQ(plan::simulate({{{0}, {1}, {2}}, {}, {&update}}), 3 + 0.75 + 2);
}

} // namespace
} // namespace neb::sim
