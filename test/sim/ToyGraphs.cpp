#include "test/sim/ToyGraphs.h"

#include "test/sim/Fixtures.h"
#include "test/sim/HashDevice.h"

#include <algorithm>
#include <map>

namespace neb::sim {
namespace {

using proto::Graph;

const TensorSpec kScalar{DType::F32, {}};

/// A value in some cloud's part of a graph.
struct Value {
  CloudId cloud;
  uint32_t index;
  auto operator<=>(const Value &) const = default;
};

/// Adds one graph to all bundles, with a transfer wherever a stage takes another cloud's value.
class GraphBuilder {
public:
  GraphBuilder(std::vector<proto::Bundle> &bundles, const Bucket &bucket) : bundles(bundles) {
    for (proto::Bundle &bundle : bundles) {
      Graph &graph = *graphs.emplace_back(bundle.add_graphs());
      graph.set_kind(bucket.kind);
      graph.set_data(bucket.data);
      graph.set_rows(bucket.rows);
      (*graph.mutable_axis_sizes())["sequence"] = bucket.width;
      if (bucket.pairedWidth > 0)
        (*graph.mutable_axis_sizes())["target/sequence"] = bucket.pairedWidth;
    }
  }

  Value input(CloudId cloud, const std::string &name, const TensorSpec &spec) {
    Value value = define(cloud, spec);
    proto::Input &input = *graphs[cloud]->add_inputs();
    input.set_name(name);
    input.set_value(value.index);
    if (name.ends_with("tokens"))
      input.set_limit(kVocabulary);
    return value;
  }

  std::vector<Value> stage(CloudId cloud, proto::Stage stage, const std::vector<Value> &operands,
                           const std::vector<TensorSpec> &resultSpecs) {
    std::vector<Value> results;
    for (Value operand : operands) {
      bool isLocal = operand.cloud == cloud && !stage.has_copies_from();
      stage.add_operands(bring(isLocal ? copyTo(stage.device(), operand) : operand, cloud));
    }
    for (const TensorSpec &spec : resultSpecs) {
      stage.add_results(results.emplace_back(define(cloud, spec)).index);
      writers[results.back()] = stage;
    }
    for (const Graph &graph : bundles[cloud].graphs())
      stage.set_entry(stage.entry() + graph.stages_size());
    *graphs[cloud]->add_stages() = std::move(stage);
    return results;
  }

  void output(CloudId cloud, const std::string &name, Value value) {
    uint32_t index = bring(value, cloud);
    proto::Output &output = *graphs[cloud]->add_outputs();
    output.set_name(name);
    output.set_value(index);
  }

private:
  Value define(CloudId cloud, const TensorSpec &spec) {
    *graphs[cloud]->add_values() = toProto(spec);
    return {cloud, uint32_t(graphs[cloud]->values_size() - 1)};
  }

  Value copyTo(uint32_t device, Value value) {
    auto writer = writers.find(value);
    if (writer == writers.end() || writer->second.device() == device)
      return value;
    proto::Stage copy;
    copy.set_name(writer->second.name() + ".copy");
    copy.set_priority(-1);
    copy.set_yields(writer->second.yields());
    copy.set_device(device);
    copy.set_copies_from(writer->second.device());
    return stage(value.cloud, copy, {value},
                 {toSpec(graphs[value.cloud]->values(int(value.index)))})[0];
  }

  uint32_t bring(Value value, CloudId cloud) {
    if (value.cloud == cloud)
      return value.index;
    auto [entry, isNew] = copies.try_emplace({value, cloud});
    if (!isNew)
      return entry->second;
    entry->second = define(cloud, toSpec(graphs[value.cloud]->values(int(value.index)))).index;
    auto describe = [&](proto::Transfer &transfer, uint32_t index, CloudId peer) {
      transfer.set_id(copies.size());
      transfer.set_value(index);
      transfer.set_peer(peer);
    };
    describe(*graphs[value.cloud]->add_sends(), value.index, cloud);
    describe(*graphs[cloud]->add_receives(), entry->second, value.cloud);
    return entry->second;
  }

  std::vector<proto::Bundle> &bundles;
  std::vector<Graph *> graphs;
  std::map<std::pair<Value, CloudId>, uint32_t> copies;
  std::map<Value, proto::Stage> writers;
};

proto::Stage stageNamed(const std::string &name, std::initializer_list<uint32_t> variables = {}) {
  proto::Stage stage;
  stage.set_name(name);
  stage.mutable_variables()->Add(variables.begin(), variables.end());
  return stage;
}

/// A stage that reads its cloud's weight and, in training, adds to this accumulator.
proto::Stage learningStage(proto::Bundle &bundle, const std::string &name, Graph::Kind kind,
                           uint32_t accumulator) {
  proto::Stage stage = stageNamed(name, {kWeight, kBuffer});
  if (isFrozen(bundle))
    return stage;
  if (accumulator == uint32_t(bundle.variables_size()))
    addVariable(bundle, name, proto::Variable::ACCUMULATOR);
  if (kind == Graph::TRAIN)
    stage.add_variables(accumulator);
  return stage;
}

proto::Stage updateStage(const proto::Bundle &bundle, const char *name) {
  proto::Stage stage = stageNamed(name);
  stage.set_phase(name);
  for (int variable = 0; variable < bundle.variables_size(); ++variable)
    stage.add_variables(variable);
  return stage;
}

std::vector<Value> addInputs(GraphBuilder &builder, CloudId owner, const Bucket &bucket) {
  return {builder.input(owner, "tokens", {DType::I32, {bucket.rows, bucket.width}}),
          builder.input(owner, "row_weights", {DType::F32, {bucket.rows}}),
          builder.input(owner, "row_keys", {DType::I32, {bucket.rows}})};
}

std::vector<Value> addSettings(GraphBuilder &builder, CloudId cloud) {
  return {builder.input(cloud, "learning_rate", kScalar),
          builder.input(cloud, "clip_norm", kScalar), builder.input(cloud, "step", kScalar)};
}

} // namespace

void addVariable(proto::Bundle &bundle, const std::string &name, proto::Variable::Kind kind) {
  proto::Variable &variable = *bundle.add_variables();
  variable.set_name(name);
  variable.set_kind(kind);
  *variable.mutable_type() = toProto(kVariableSpec);
}

void addBatchGraph(std::vector<proto::Bundle> &bundles, uint64_t seed, const Bucket &bucket) {
  auto [kind, data, rows, width, pairedWidth, isLocal] = bucket;
  Dice dice(seed);
  GraphBuilder builder(bundles, bucket);
  CloudId cloud = dataSet(bundles[0], data).owner();
  std::vector<Value> operands = addInputs(builder, cloud, bucket);
  if (pairedWidth > 0) {
    CloudId partner = dataSet(bundles[0], 1).owner();
    TensorSpec tokens{DType::I32, {rows, pairedWidth}};
    operands.push_back(builder.stage(partner, stageNamed("embed", {kWeight}),
                                     {builder.input(partner, "target/tokens", tokens)},
                                     {tokens})[0]);
  }
  std::vector<Value> results;
  std::vector<uint32_t> accumulators(bundles.size(), kFirstAccumulator);
  for (int index = 0, count = dice.between(1, 3 * int(bundles.size())); index < count; ++index) {
    // Data sets share the accumulators, and have names of their own for their stages.
    std::string name = fmt::format("stage{}{}", index, std::string(data, '+'));
    proto::Stage stage = learningStage(bundles[cloud], name, kind, accumulators[cloud]++);
    stage.set_priority(dice.between(0, 2));
    auto integer = DType(dice.between(int(DType::U8), int(DType::I64)));
    std::ranges::copy(
        builder.stage(cloud, stage, operands, {{integer, {rows, width}}, {DType::F32, {rows, 2}}}),
        std::back_inserter(results));

    // The walk goes on to a neighbour, whose stage takes any results that can reach it.
    std::vector<CloudId> near = isLocal ? std::vector<CloudId>() : peersOf(bundles[cloud]);
    near.push_back(cloud);
    cloud = near[dice.between(0, int(near.size()) - 1)];
    near = peersOf(bundles[cloud]);
    operands.clear();
    for (Value value : results)
      if ((value.cloud == cloud || std::ranges::count(near, value.cloud) > 0) &&
          dice.chance(value >= results.end()[-2] && value <= results.back() ? 0.8 : 0.25))
        operands.push_back(value);
  }
  if (kind != Graph::EVAL)
    return;
  std::vector<Value> scores = builder.stage(cloud, stageNamed("score"), operands,
                                            {kScalar, kScalar, {DType::I32, {rows, width}}});
  std::vector<CloudId> near = peersOf(bundles[cloud]);
  CloudId reporter = near.empty() || dice.chance(0.5) || isLocal ? cloud : near[0];
  // One cloud knows an evaluation's scores, and they are the first data set's.
  for (size_t i = 0; const char *name : {"loss_sum", "targets", "predictions"})
    if (data == 0)
      builder.output(reporter, name, scores[i++]);
}

void addUpdateGraph(std::vector<proto::Bundle> &bundles, bool exchangesNorms) {
  GraphBuilder builder(bundles, {});
  std::map<CloudId, Value> norms;
  for (CloudId cloud = 0; cloud < bundles.size(); ++cloud)
    if (!isFrozen(bundles[cloud]))
      norms[cloud] = builder.stage(cloud, updateStage(bundles[cloud], "norm"), {}, {kScalar})[0];
  CloudId owner = bundles[0].data().owner();
  for (auto [cloud, norm] : norms) {
    std::vector<Value> operands = {norm};
    std::ranges::copy(addSettings(builder, cloud), std::back_inserter(operands));
    for (CloudId peer : peersOf(bundles[cloud]))
      if (exchangesNorms && norms.contains(peer))
        operands.push_back(norms[peer]);
    std::vector<Value> results = builder.stage(cloud, updateStage(bundles[cloud], kApplyPhase),
                                               operands, {kScalar, kScalar});
    builder.output(cloud, "gradient_norm", results[0]);
    if (cloud == (norms.contains(owner) ? owner : norms.begin()->first))
      builder.output(cloud, "loss", results[1]);
  }
}

void addExchangeGraph(std::vector<proto::Bundle> &bundles, const std::vector<TensorSpec> &tensors,
                      const Graph &when) {
  GraphBuilder builder(bundles, {});
  auto exchanging = [](const char *name) {
    proto::Stage stage = stageNamed(name, {kWeight, kMoment});
    stage.set_phase(kExchangePhase);
    return stage;
  };
  std::vector<std::vector<Value>> encoded(bundles.size());
  for (CloudId cloud = 0; cloud < bundles.size(); ++cloud)
    encoded[cloud] = builder.stage(cloud, exchanging("encode"), {}, tensors);
  for (CloudId cloud = 0; cloud < bundles.size(); ++cloud) {
    std::vector<Value> operands = encoded[cloud];
    for (CloudId peer : peersOf(bundles[cloud]))
      std::ranges::copy(encoded[peer], std::back_inserter(operands));
    builder.stage(cloud, exchanging("decode"), operands, {kScalar});
  }
  for (proto::Bundle &bundle : bundles)
    bundle.mutable_graphs()->rbegin()->MergeFrom(when);
}

void addDelayedExchange(std::vector<proto::Bundle> &bundles, const TensorSpec &tensor,
                        const Graph &when) {
  std::vector<uint32_t> noted;
  auto storing = [&](const char *name, CloudId cloud) {
    proto::Stage stage = stageNamed(name, {noted[cloud]});
    stage.set_phase(kExchangePhase);
    return stage;
  };
  GraphBuilder start(bundles, {});
  for (proto::Bundle &bundle : bundles) {
    noted.push_back(bundle.variables_size());
    addVariable(bundle, fmt::format("noted{}", bundle.graphs_size()),
                proto::Variable::OPTIMIZER_STATE);
    bundle.mutable_variables()->rbegin()->set_is_dispensable(true);
    proto::Stage stage = storing("note", bundle.cloud());
    stage.add_variables(kWeight);
    start.stage(bundle.cloud(), stage, {}, {kScalar});
    bundle.mutable_graphs()->rbegin()->MergeFrom(when);
    bundle.mutable_graphs()->rbegin()->clear_delay();
  }

  // Two hops, so that a cloud has work in the midst of other steps.
  GraphBuilder builder(bundles, {});
  std::vector<Value> last(bundles.size());
  for (std::string name : {"send", "add", "merge"}) {
    std::vector<Value> before = last;
    for (CloudId cloud = 0; cloud < bundles.size(); ++cloud) {
      proto::Stage stage =
          name == "merge" ? storing("merge", cloud) : stageNamed(name, {noted[cloud]});
      stage.set_yields(name == "merge");
      std::vector<Value> operands;
      for (CloudId peer : name == "send" ? std::vector<CloudId>() : peersOf(bundles[cloud]))
        operands.push_back(before[peer]);
      last[cloud] = builder.stage(cloud, stage, operands, {tensor})[0];
    }
  }
  for (proto::Bundle &bundle : bundles)
    bundle.mutable_graphs()->rbegin()->MergeFrom(when);
}

void addPipelineGraph(std::vector<proto::Bundle> &bundles, size_t data,
                      std::span<const Place> route, Schedule schedule) {
  Bucket bucket{Graph::TRAIN, data, /*rows=*/1, kWidth};
  GraphBuilder builder(bundles, bucket);
  int count = int(route.size());
  bool isGPipe = schedule == Schedule::GPipe;
  auto add = [&](char phase, int segment, int urgency, const std::vector<Value> &operands) {
    proto::Stage stage = stageNamed(fmt::format("{}{}.{}", phase, segment, data));
    stage.set_device(route[segment].device);
    stage.set_priority(urgency * count + (phase == 'F' ? count - 1 - segment : segment));
    stage.set_yields(isGPipe && phase != 'F');
    return builder.stage(route[segment].cloud, stage, operands, {kActivationSpec, kScalar});
  };
  // A stage's first result is passed on, and its second is kept for the next phase.
  std::vector<Value> passed = addInputs(builder, route[0].cloud, bucket), kept;
  for (int segment = 0; segment < count; ++segment) {
    std::vector<Value> results = add('F', segment, isGPipe ? 0 : 2, passed);
    passed = {results[0]};
    kept.push_back(results[1]);
  }
  for (int segment = count - 1; segment >= 0 && schedule != Schedule::ForwardOnly; --segment) {
    std::vector<Value> results = add('B', segment, 1, {passed[0], kept[segment]});
    passed = {results[0]};
    if (!isGPipe)
      add('W', segment, 3, {results[1]});
  }
}

void addStreamGraph(std::vector<proto::Bundle> &bundles, const Bucket &bucket) {
  GraphBuilder builder(bundles, bucket);
  CloudId owner = dataSet(bundles[0], bucket.data).owner();
  auto add = [&](CloudId cloud, const std::string &name, const std::vector<Value> &operands,
                 const std::vector<TensorSpec> &results) {
    return builder.stage(cloud, learningStage(bundles[cloud], name, bucket.kind, kFirstAccumulator),
                         operands, results);
  };
  std::vector<Value> samples = add(owner, "generate", addInputs(builder, owner, bucket),
                                   {{DType::I16, {bucket.rows, 16 * bucket.width}}});
  std::vector<Value> scores =
      add(0, fmt::format("judge{}", bucket.data), samples, {kScalar, kScalar});
  if (bucket.kind == Graph::EVAL) {
    builder.output(0, "loss_sum", scores[0]);
    builder.output(0, "targets", scores[1]);
  }
}

void addOwnUpdateGraph(std::vector<proto::Bundle> &bundles, CloudId cloud) {
  GraphBuilder builder(bundles, {});
  Value loss = builder.stage(cloud, updateStage(bundles[cloud], kApplyPhase),
                             addSettings(builder, cloud), {kScalar})[0];
  builder.output(cloud, "loss." + bundles[0].clouds(int(cloud)).name(), loss);
  if (cloud == 0)
    builder.output(cloud, "loss", loss);
}

} // namespace neb::sim
