#include "test/sim/ToyJob.h"

#include "runtime/format/Keys.h"
#include "support/Elements.h"
#include "support/Sha256.h"
#include "support/TensorNames.h"
#include "test/sim/ToyGraphs.h"

#include <algorithm>
#include <numeric>

namespace neb::sim {
namespace {

namespace fs = std::filesystem;
using proto::Graph;

proto::Data &mutableDataSet(proto::Bundle &bundle, size_t index) {
  return index == 0 ? *bundle.mutable_data() : *bundle.mutable_further_data(int(index - 1));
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

/// A tree, and at times more links; or a star round cloud 0; or all links.
proto::Bundle drawClouds(Dice &dice, int cloudCount, Shape shape) {
  proto::Bundle common;
  for (int cloud = 0; cloud < cloudCount; ++cloud) {
    common.add_clouds()->set_name(fmt::format("cloud{}", cloud));
    for (int other = 0, parent = dice.between(0, std::max(cloud - 1, 0)); other < cloud; ++other) {
      if (shape == Shape::Streams
              ? other > 0
              : shape != Shape::Fragments && other != parent && !dice.chance(0.3))
        continue;
      proto::Link &link = *common.add_links();
      link.set_first(other);
      link.set_second(cloud);
    }
  }
  return common;
}

/// The owner of each data set.
std::vector<CloudId> drawOwners(Dice &dice, proto::Bundle common, Shape shape) {
  auto anyCloud = [&] { return CloudId(dice.between(0, common.clouds_size() - 1)); };
  CloudId first = anyCloud();
  common.set_cloud(first);
  std::vector<CloudId> near = peersOf(common);
  if (shape == Shape::SeveralDataSets)
    return {first, anyCloud(), first};
  if (shape == Shape::Paired)
    return {first, near.empty() ? first : near.back()};
  if (shape == Shape::Pipeline)
    return {first};
  if (shape >= Shape::DataParallel) {
    std::vector<CloudId> all(common.clouds_size());
    std::iota(all.begin(), all.end(), 0);
    return all;
  }
  common.set_cloud(0);
  return peersOf(common);
}

void addDataSets(Dice &dice, proto::Bundle &common, Shape shape, uint64_t seed,
                 const ScratchFolder &folder) {
  for (size_t index = 0; CloudId owner : drawOwners(dice, common, shape)) {
    proto::Data &data = index == 0 ? *common.mutable_data() : *common.add_further_data();
    data.set_owner(owner);
    data.set_name(shape == Shape::Paired && index == 1 ? "target" : fmt::format("set{}", index));
    data.set_shuffle(true);
    data.set_seed(seed + index++);
  }
  for (size_t index = 0; index < dataSetCount(common); ++index) {
    proto::Data &data = mutableDataSet(common, index);
    fs::path path = dataSetFolder(
        common, index, folder / common.clouds(int(data.owner())).name() / kBundleDataFolder);
    if (data.name() == "target")
      data.set_paired_with(0);
    auto rowsLike = [&](const proto::Split &first, int otherwise) {
      return data.has_paired_with() ? int64_t(first.rows()) : otherwise;
    };
    data.set_batch_size(dice.between(1, 9));
    *data.mutable_train() = writeSplit(path / "train.safetensors",
                                       rowsLike(common.data().train(), dice.between(1, 30)), dice);
    // Now and then an evaluation is long enough to need credit and several rounds.
    int evalRows = dice.chance(0.1) ? 80 : dice.between(1, 9);
    if (index < 2)
      *data.mutable_eval() =
          writeSplit(path / "eval.safetensors", rowsLike(common.data().eval(), evalRows), dice);
  }
}

/// The phases have stages of the same names, but other values.
void addExchanges(Dice &dice, std::vector<proto::Bundle> &bundles) {
  auto add = [&](int64_t first, int64_t last, int64_t period) {
    Graph when;
    when.set_first_step(first);
    when.set_last_step(last);
    when.set_period(period);
    std::vector<TensorSpec> tensors(dice.between(1, 3));
    for (TensorSpec &spec : tensors)
      spec = {DType(dice.between(int(DType::U8), int(DType::I64))), {dice.between(1, 40)}};
    addExchangeGraph(bundles, tensors, when);
  };
  int second = dice.between(2, 4), third = second + dice.between(1, 4), period = dice.between(0, 3);
  add(dice.between(1, 2), 0, 0);
  add(0, second - 1, period);
  add(second, third - 1, period);
  add(third, INT64_MAX, period);
}

void addFragments(Dice &dice, std::vector<proto::Bundle> &bundles) {
  Graph when;
  when.set_period(dice.between(2, 6));
  when.set_delay(dice.between(dice.chance(0.8), int(when.period()) - 1));
  int first = bundles[0].graphs_size(), count = dice.between(1, 3);
  for (int fragment = 0; fragment < count; ++fragment) {
    when.set_offset(dice.between(0, int(when.period()) - 1));
    addDelayedExchange(bundles, {DType::I16, {dice.between(1, 400)}}, when);
  }
  // What has merged goes into the weights with the next update.
  for (proto::Bundle &bundle : bundles) {
    Graph &update = *bundle.mutable_graphs(first - 1);
    proto::Stage &apply = *update.mutable_stages(update.stages_size() - 1);
    for (int fragment = count; fragment > 0; --fragment)
      apply.add_variables(bundle.variables_size() - fragment);
  }
}

void addGraphs(Dice &dice, std::vector<proto::Bundle> &bundles, Shape shape) {
  bool isPaired = shape == Shape::Paired;
  for (size_t data = 0; data < (isPaired ? 1 : dataSetCount(bundles[0])); ++data) {
    uint64_t structure = dice.bits();
    int64_t rows = dice.between(1, 3);
    for (Graph::Kind kind : {Graph::TRAIN, Graph::EVAL}) {
      for (int64_t width : {kWidth / 2, kWidth}) {
        if (shape == Shape::Streams)
          addStreamGraph(bundles, {kind, data, rows, width});
        else
          addBatchGraph(
              bundles, structure,
              {kind, data, rows, width, isPaired ? kWidth / 2 : 0, shape >= Shape::DataParallel});
        if (isPaired)
          addBatchGraph(bundles, structure, {kind, data, rows, width, kWidth});
      }
    }
  }
  if (shape == Shape::DataParallel)
    addExchanges(dice, bundles);
  if (shape != Shape::Streams)
    addUpdateGraph(bundles, /*exchangesNorms=*/dice.chance(0.8) && shape != Shape::Fragments);
  for (CloudId cloud = 0; shape == Shape::Streams && cloud < bundles.size(); ++cloud)
    addOwnUpdateGraph(bundles, cloud);
  if (shape == Shape::Fragments)
    addFragments(dice, bundles);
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

ToyJob::ToyJob(uint64_t seed, int cloudCount, Shape shape) : shape(shape) {
  Dice dice(seed);
  settings = {.steps = dice.between(4, 12),
              .checkpointEvery = dice.between(1, 4),
              .evalEvery = dice.between(0, 5)};
  proto::Bundle common = drawClouds(dice, cloudCount, shape);
  common.set_plan_hash(sha256(std::to_string(seed)));
  addDataSets(dice, common, shape, seed, folder);
  std::optional<CloudId> frozen;
  if (shape == Shape::Paired && cloudCount > 1 && seed % 3 < 2)
    frozen = dataSet(common, seed % 3).owner();

  for (CloudId cloud = 0; cloud < CloudId(cloudCount); ++cloud) {
    proto::Bundle &bundle = bundles.emplace_back(common);
    bundle.set_cloud(cloud);
    bundle.set_in_flight(dice.between(1, 4));
    addVariable(bundle, "weight",
                cloud == frozen ? proto::Variable::BUFFER : proto::Variable::WEIGHT);
    addVariable(bundle, "buffer", proto::Variable::BUFFER);
    if (cloud != frozen)
      addVariable(bundle, "moment", proto::Variable::OPTIMIZER_STATE);
    writeTensors(bundleFolder(cloud) / kBundleWeightsFile,
                 {{{"weight", kVariableSpec}, {1, 2, 3, cloud}},
                  {{"buffer", kVariableSpec}, {5, 6, 7, cloud}}});
  }
  addGraphs(dice, bundles, shape);
  for (const proto::Bundle &bundle : bundles)
    must(checkBundle(bundle));
}

fs::path ToyJob::bundleFolder(CloudId cloud) const {
  return folder / bundles[0].clouds(int(cloud)).name();
}

fs::path ToyJob::runFolder(CloudId cloud) const { return folder / fmt::format("run{}", cloud); }

void ToyJob::resize(size_t index, int rows) {
  Dice dice(rows);
  fs::path path = dataSetFolder(bundles[0], index, dataFolder(dataSet(bundles[0], index).owner()));
  proto::Split split = writeSplit(path / "train.safetensors", rows, dice);
  for (proto::Bundle &bundle : bundles) {
    proto::Data &data = mutableDataSet(bundle, index);
    data.set_batch_size(rows);
    *data.mutable_train() = split;
    data.clear_eval();
  }
}

void ToyJob::mirror(CloudId cloud, CloudId keeper) {
  for (proto::Bundle &bundle : bundles)
    bundle.mutable_clouds(int(cloud))->set_mirror(keeper);
}

void ToyJob::adapt() {
  for (proto::Bundle &bundle : bundles) {
    for (proto::Link &link : *bundle.mutable_links()) {
      link.set_adaptive_bits(32);
      for (Graph &graph : *bundle.mutable_graphs()) {
        if (graph.kind() == Graph::UPDATE || graph.stages().empty())
          continue;
        proto::Input &input = *graph.add_inputs();
        input.set_name(std::string(kCodecStepPrefix) + nameOf(bundle, link));
        input.set_value(graph.values_size());
        *graph.add_values() = toProto({DType::F32, {}});
        graph.mutable_stages(0)->add_operands(input.value());
      }
    }
    must(checkBundle(bundle));
  }
}

void ToyJob::allowAway(CloudId cloud, Seconds patience) {
  for (proto::Bundle &bundle : bundles) {
    bundle.mutable_clouds(int(cloud))->set_away_after_seconds(patience.count());
    bundle.set_sites_may_leave(shape == Shape::Fragments);
  }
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
