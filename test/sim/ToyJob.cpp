#include "test/sim/ToyJob.h"

#include "runtime/format/Keys.h"
#include "support/Elements.h"
#include "support/Sha256.h"
#include "test/sim/HashDevice.h"

#include <algorithm>
#include <map>

namespace neb::sim {
namespace {

namespace fs = std::filesystem;
using proto::Graph;

constexpr int64_t kWidth = 6, kVocabulary = 50;
const TensorSpec kVariableSpec{DType::F32, {4}};
const TensorSpec kScalar{DType::F32, {}};

/// Every cloud has these variables, and then an accumulator for each of its stages.
enum : uint32_t { kWeight, kBuffer, kMoment, kFirstAccumulator };

/// A value in some cloud's part of a graph.
struct Value {
  CloudId cloud;
  uint32_t index;
  auto operator<=>(const Value &) const = default;
};

/// Adds one graph to all bundles, with a transfer wherever a stage takes another cloud's value.
class GraphBuilder {
public:
  GraphBuilder(std::vector<proto::Bundle> &bundles, Graph::Kind kind, int64_t rows, int64_t width)
      : bundles(bundles) {
    for (proto::Bundle &bundle : bundles) {
      Graph &graph = *graphs.emplace_back(bundle.add_graphs());
      graph.set_kind(kind);
      graph.set_rows(rows);
      (*graph.mutable_axis_sizes())["sequence"] = width;
    }
  }

  Value input(CloudId cloud, const std::string &name, const TensorSpec &spec) {
    Value value = define(cloud, spec);
    proto::Input &input = *graphs[cloud]->add_inputs();
    input.set_name(name);
    input.set_value(value.index);
    if (name == "tokens")
      input.set_limit(kVocabulary);
    return value;
  }

  std::vector<Value> stage(CloudId cloud, proto::Stage stage, const std::vector<Value> &operands,
                           const std::vector<TensorSpec> &resultSpecs) {
    std::vector<Value> results;
    for (Value operand : operands)
      stage.add_operands(bring(operand, cloud));
    for (const TensorSpec &spec : resultSpecs)
      stage.add_results(results.emplace_back(define(cloud, spec)).index);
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
};

proto::Stage stageNamed(const std::string &name, std::initializer_list<uint32_t> variables = {}) {
  proto::Stage stage;
  stage.set_name(name);
  stage.mutable_variables()->Add(variables.begin(), variables.end());
  return stage;
}

void addVariable(proto::Bundle &bundle, const std::string &name, proto::Variable::Kind kind) {
  proto::Variable &variable = *bundle.add_variables();
  variable.set_name(name);
  variable.set_kind(kind);
  *variable.mutable_type() = toProto(kVariableSpec);
}

/// `seed` alone decides the structure, so all buckets share it.
void addBatchGraph(std::vector<proto::Bundle> &bundles, uint64_t seed, Graph::Kind kind,
                   int64_t rows, int64_t width) {
  Dice dice(seed);
  GraphBuilder builder(bundles, kind, rows, width);
  CloudId cloud = bundles[0].data().owner();
  std::vector<Value> operands = {builder.input(cloud, "tokens", {DType::I32, {rows, width}}),
                                 builder.input(cloud, "row_weights", {DType::F32, {rows}}),
                                 builder.input(cloud, "row_keys", {DType::I32, {rows}})};
  std::vector<Value> results;
  std::vector<uint32_t> accumulators(bundles.size(), kFirstAccumulator);
  for (int index = 0, count = dice.between(1, 3 * int(bundles.size())); index < count; ++index) {
    proto::Stage stage = stageNamed(fmt::format("stage{}", index), {kWeight, kBuffer});
    stage.set_priority(dice.between(0, 2));
    uint32_t accumulator = accumulators[cloud]++;
    if (accumulator == uint32_t(bundles[cloud].variables_size()))
      addVariable(bundles[cloud], stage.name(), proto::Variable::ACCUMULATOR);
    if (kind == Graph::TRAIN)
      stage.add_variables(accumulator);
    auto integer = DType(dice.between(int(DType::U8), int(DType::I64)));
    std::ranges::copy(
        builder.stage(cloud, stage, operands, {{integer, {rows, width}}, {DType::F32, {rows, 2}}}),
        std::back_inserter(results));

    // The walk goes on to a neighbour, whose stage takes any results that can reach it.
    std::vector<CloudId> near = peersOf(bundles[cloud]);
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
  CloudId reporter = near.empty() || dice.chance(0.5) ? cloud : near[0];
  for (size_t i = 0; const char *name : {"loss_sum", "targets", "predictions"})
    builder.output(reporter, name, scores[i++]);
}

void addUpdateGraph(std::vector<proto::Bundle> &bundles, bool exchangesNorms) {
  GraphBuilder builder(bundles, Graph::UPDATE, 0, 0);
  std::vector<Value> norms;
  auto withAllVariables = [&](CloudId cloud, const char *name) {
    proto::Stage stage = stageNamed(name);
    stage.set_phase(name);
    for (int variable = 0; variable < bundles[cloud].variables_size(); ++variable)
      stage.add_variables(variable);
    return stage;
  };
  norms.reserve(bundles.size());
  for (CloudId cloud = 0; cloud < bundles.size(); ++cloud)
    norms.push_back(builder.stage(cloud, withAllVariables(cloud, "norm"), {}, {kScalar})[0]);
  for (CloudId cloud = 0; cloud < bundles.size(); ++cloud) {
    std::vector<Value> operands = {norms[cloud]};
    for (const char *setting : {"learning_rate", "clip_norm", "step"})
      operands.push_back(builder.input(cloud, setting, kScalar));
    for (CloudId peer : exchangesNorms ? peersOf(bundles[cloud]) : std::vector<CloudId>())
      operands.push_back(norms[peer]);
    std::vector<Value> results =
        builder.stage(cloud, withAllVariables(cloud, kApplyPhase), operands, {kScalar, kScalar});
    builder.output(cloud, "gradient_norm", results[0]);
    if (cloud == bundles[0].data().owner())
      builder.output(cloud, "loss", results[1]);
  }
}

proto::Split writeSplit(const fs::path &path, int64_t rows, Dice &dice) {
  IntegerTensor tokens{{"tokens", {DType::U8, {rows, kWidth}}}};
  IntegerTensor lengths{{"lengths.sequence", {DType::I16, {rows}}}};
  for (int64_t row = 0; row < rows; ++row) {
    lengths.values.push_back(dice.between(1, kWidth));
    for (int64_t column = 0; column < kWidth; ++column)
      tokens.values.push_back(column < lengths.values[row] ? dice.between(1, kVocabulary - 1) : 0);
  }
  proto::Split split;
  split.set_file(path.filename());
  split.set_rows(rows);
  split.set_sha256(writeTensors(path, {tokens, lengths}));
  return split;
}

/// A tree, and at times more links.
proto::Bundle drawClouds(Dice &dice, int cloudCount) {
  proto::Bundle common;
  for (int cloud = 0; cloud < cloudCount; ++cloud) {
    common.add_clouds()->set_name(fmt::format("cloud{}", cloud));
    for (int other = 0, parent = dice.between(0, std::max(cloud - 1, 0)); other < cloud; ++other) {
      if (other != parent && !dice.chance(0.3))
        continue;
      proto::Link &link = *common.add_links();
      link.set_first(other);
      link.set_second(cloud);
    }
  }
  return common;
}

} // namespace

std::string writeTensors(const fs::path &path, const std::vector<IntegerTensor> &tensors) {
  std::vector<NamedSpec> specs;
  std::ranges::transform(tensors, std::back_inserter(specs), &IntegerTensor::named);
  must(createFolder(path.parent_path()));
  SafetensorsWriter writer = must(SafetensorsWriter::create(path, specs));
  for (const auto &[named, values] : tensors) {
    std::vector<std::byte> bytes(named.spec.bytes());
    convertElements(DType::I64, std::as_bytes(std::span(values)), named.spec.dtype, bytes);
    must(writer.append(bytes));
  }
  must(writer.commit());
  return must(sha256OfFile(path));
}

ToyJob::ToyJob(uint64_t seed, int cloudCount) {
  Dice dice(seed);
  settings = {.steps = dice.between(4, 12),
              .checkpointEvery = dice.between(1, 4),
              .evalEvery = dice.between(0, 5)};
  proto::Bundle common = drawClouds(dice, cloudCount);
  common.set_plan_hash(sha256(std::to_string(seed)));
  proto::Data &data = *common.mutable_data();
  data.set_owner(dice.between(0, cloudCount - 1));
  data.set_batch_size(dice.between(1, 9));
  data.set_shuffle(true);
  data.set_seed(seed);
  fs::path dataPath = folder / common.clouds(int(data.owner())).name() / kBundleDataFolder;
  *data.mutable_train() = writeSplit(dataPath / "train.safetensors", dice.between(1, 30), dice);
  // Now and then an evaluation is long enough to need credit and several rounds.
  *data.mutable_eval() =
      writeSplit(dataPath / "eval.safetensors", dice.chance(0.1) ? 80 : dice.between(1, 9), dice);

  for (CloudId cloud = 0; cloud < CloudId(cloudCount); ++cloud) {
    proto::Bundle &bundle = bundles.emplace_back(common);
    bundle.set_cloud(cloud);
    bundle.set_in_flight(dice.between(1, 4));
    addVariable(bundle, "weight", proto::Variable::WEIGHT);
    addVariable(bundle, "buffer", proto::Variable::BUFFER);
    addVariable(bundle, "moment", proto::Variable::OPTIMIZER_STATE);
    writeTensors(bundleFolder(cloud) / kBundleWeightsFile,
                 {{{"weight", kVariableSpec}, {1, 2, 3, cloud}},
                  {{"buffer", kVariableSpec}, {5, 6, 7, cloud}}});
  }
  uint64_t structure = dice.bits();
  int64_t rows = dice.between(1, 3);
  for (Graph::Kind kind : {Graph::TRAIN, Graph::EVAL})
    for (int64_t width : {kWidth / 2, kWidth})
      addBatchGraph(bundles, structure, kind, rows, width);
  addUpdateGraph(bundles, /*exchangesNorms=*/dice.chance(0.8));
  for (const proto::Bundle &bundle : bundles)
    must(checkBundle(bundle));
}

fs::path ToyJob::bundleFolder(CloudId cloud) const {
  return folder / bundles[0].clouds(int(cloud)).name();
}

fs::path ToyJob::runFolder(CloudId cloud) const { return folder / fmt::format("run{}", cloud); }

void ToyJob::mirror(CloudId cloud, CloudId keeper) {
  for (proto::Bundle &bundle : bundles)
    bundle.mutable_clouds(int(cloud))->set_mirror(keeper);
}

void ToyJob::writeBundles() {
  for (proto::Bundle &bundle : bundles) {
    for (CloudId cloud = 0; cloud < bundles.size(); ++cloud)
      bundle.mutable_clouds(int(cloud))
          ->set_public_key(must(ensureKey(bundleFolder(cloud) / kBundleKeyFile)));
    for (const auto &[key, text] : settingsAsText(settings))
      (*bundle.mutable_settings())[key] = text;
    must(writeBundle(bundleFolder(bundle.cloud()), bundle));
  }
}

} // namespace neb::sim
