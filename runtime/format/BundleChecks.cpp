#include "runtime/format/Fetched.h"
#include "runtime/format/Layout.h"
#include "runtime/format/Limits.h"
#include "runtime/format/Settings.h"
#include "support/Codec.h"
#include "support/Packed.h"
#include "support/Safetensors.h"
#include "support/Slices.h"
#include "support/TensorNames.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

namespace neb {
namespace {

using proto::Graph;

Status checkType(const proto::TensorType &type) {
  if (!proto::DType_IsValid(type.dtype()) || size_t(type.shape_size()) > kMaxRank)
    return badInput("a tensor has an unknown type or more than {} dimensions", kMaxRank);
  if (checkedBytes(toSpec(type)).value_or(SIZE_MAX) > kMaxTensorBytes)
    return badInput("a tensor {} exceeds the limit of {} bytes", describe(toSpec(type)),
                    kMaxTensorBytes);
  return {};
}

Status checkClouds(const proto::Bundle &bundle) {
  size_t count = bundle.clouds_size();
  if (count > kMaxClouds)
    return badInput("has {} clouds, and the limit is {}", count, kMaxClouds);
  if (bundle.cloud() >= count)
    return badInput("its cloud is not among its {} clouds", count);

  // Names become folders' names.
  for (const proto::Cloud &cloud : bundle.clouds())
    if (cloud.name().empty() || cloud.name()[0] == '.' ||
        cloud.name().find('/') != std::string::npos)
      return badInput("\"{}\" is not a cloud's name", cloud.name());
  return {};
}

Status checkLinks(const proto::Bundle &bundle) {
  size_t count = bundle.clouds_size();
  std::vector<size_t> component(count);
  std::ranges::generate(component, [next = size_t{0}]() mutable { return next++; });
  std::set<std::pair<CloudId, CloudId>> seen;
  for (const proto::Link &link : bundle.links()) {
    if (link.first() >= count || link.second() >= count || link.first() == link.second() ||
        !seen.insert(std::minmax({link.first(), link.second()})).second)
      return badInput("a link between clouds {} and {} is repeated or impossible", link.first(),
                      link.second());
    for (double figure : {link.bits_per_second(), link.rtt_seconds()})
      if (!std::isfinite(figure) || figure < 0)
        return badInput("a link has a bandwidth or round trip of {}", figure);
    if (link.adaptive_bits() != 0 && std::ranges::count(kAdaptiveBits, link.adaptive_bits()) == 0)
      return badInput("a link's codec cannot start with {} bits", link.adaptive_bits());
    std::ranges::replace(component, size_t{component[link.first()]},
                         size_t{component[link.second()]});
  }
  for (CloudId cloud = 0; const proto::Cloud &entry : bundle.clouds()) {
    if (entry.has_mirror() && !findLink(bundle, cloud, entry.mirror()))
      return badInput("no link joins cloud \"{}\" to the cloud that mirrors it", entry.name());
    ++cloud;
  }
  for (size_t cloud = 1; cloud < count; ++cloud)
    if (component[cloud] != component[0])
      return badInput(R"(no links lead from cloud "{}" to cloud "{}"; add a [[link]])",
                      bundle.clouds(0).name(), bundle.clouds(int(cloud)).name());
  return {};
}

Status checkSource(const proto::Variable &variable) {
  const proto::Source &source = variable.source();
  NEB_TRY(checkType(source.type()));
  TensorSpec own = toSpec(variable.type()), given = toSpec(source.type());
  uint32_t bits = source.packed_bits();
  bool fits = bits == 0 ? isFloat(own.dtype) && own.shape == given.shape
                        : (bits == 4 || bits == 8) && !given.shape.empty() &&
                              given.shape.back() % kBlockValues == 0 && fetchedSpec(source) == own;
  if (!fits || !fromProto(source).isValid())
    return badInput("variable \"{}\" cannot be made from its source", variable.name());
  return {};
}

Status checkSlices(const proto::Variable &variable, int64_t replicas) {
  int64_t slice = variable.slice_elements();
  if (slice != 0 && (slice % kSliceUnit != 0 || slice > int64_t(kMaxTensorBytes) ||
                     slice < sliceElements(toSpec(variable.type()).elements(), replicas)))
    return badInput("variable \"{}\" cannot be cut into slices of {}", variable.name(), slice);
  return {};
}

Status checkVariables(const proto::Bundle &bundle) {
  std::set<std::pair<std::string_view, uint32_t>> names;
  for (const proto::Variable &variable : bundle.variables()) {
    NEB_TRY(checkType(variable.type()));
    uint32_t copy = variable.kind() == proto::Variable::BUFFER ? variable.device() : 0;
    if (!proto::Variable::Kind_IsValid(variable.kind()) ||
        !names.emplace(variable.name(), copy).second)
      return badInput("variable \"{}\" is repeated or of an unknown kind", variable.name());
    if (variable.kind() == proto::Variable::ROUNDED_WEIGHT &&
        !isFloat(toSpec(variable.type()).dtype))
      return badInput("variable \"{}\" is a rounded weight, and holds no floats", variable.name());
    if (!variable.role().empty() && variable.of().empty())
      return badInput(R"(variable "{}" is the {} of no weight)", variable.name(), variable.role());
    if (variable.has_source())
      NEB_TRY(checkSource(variable));
    NEB_TRY(checkSlices(variable, std::max<int64_t>(1, bundle.replicas())));
  }
  return {};
}

/// Walks one graph in the order in which its values come to be.
class GraphChecker {
public:
  GraphChecker(const proto::Bundle &bundle, const Graph &graph)
      : bundle(bundle), graph(graph), sources(graph.values_size(), Source::None) {}

  Status check() {
    if (!Graph::Kind_IsValid(graph.kind()) || !proto::Survey_IsValid(graph.survey()) ||
        (graph.kind() != Graph::UPDATE && graph.rows() == 0))
      return badInput("is of an unknown kind or has no rows");
    if (graph.delay() != 0 && (graph.kind() != Graph::UPDATE || graph.survey() != proto::NO_SURVEY))
      return badInput("has a delay, and is no step's update");
    for (const proto::TensorType &type : graph.values())
      NEB_TRY(checkType(type));
    for (const proto::Input &input : graph.inputs())
      NEB_TRY(checkInput(input));
    for (const proto::Transfer &receive : graph.receives())
      NEB_TRY(define(receive.value(), Source::Receive));
    for (const proto::Stage &stage : graph.stages())
      NEB_TRY(checkStage(stage));
    for (const proto::Transfer &send : graph.sends())
      if (sourceOf(send.value()) != Source::Stage)
        return badInput("transfer {} sends what is no stage's result", send.id());
    for (const proto::Output &output : graph.outputs())
      NEB_TRY(checkOutput(output));
    NEB_TRY(checkTransfers(graph.receives()));
    if (std::ranges::count(sources, Source::None) > 0)
      return badInput("has a value without a source");
    return checkTransfers(graph.sends());
  }

private:
  enum class Source { None, Input, Receive, Stage };

  Source sourceOf(uint32_t value) const {
    return value < sources.size() ? sources[value] : Source::None;
  }
  TensorSpec specOf(uint32_t value) const { return toSpec(graph.values(int(value))); }
  bool isScalar(uint32_t value) const { return specOf(value) == TensorSpec{DType::F32, {}}; }
  bool isPerRow(uint32_t value) const {
    TensorSpec spec = specOf(value);
    return !spec.shape.empty() && spec.shape[0] == graph.rows();
  }

  Status define(uint32_t value, Source source) {
    if (value >= sources.size() || sources[value] != Source::None)
      return badInput("value {} is unknown or has two sources", value);
    sources[value] = source;
    return {};
  }

  bool suits(const proto::Input &input) const {
    const std::string &name = input.name();
    if (graph.kind() == Graph::UPDATE && name.starts_with(kIsAwayPrefix))
      return isScalar(input.value()) && findCloud(bundle, name.substr(kIsAwayPrefix.size()));
    if (graph.kind() == Graph::UPDATE)
      return isScalar(input.value()) && (name == kLearningRateInput || name == kClipNormInput ||
                                         name == kStepInput || name == kIsLastStepInput);
    if (name.starts_with(kCodecStepPrefix))
      return isScalar(input.value()) && findAdaptiveLink(bundle, name);
    DataName source = resolveDataName(bundle, graph, name);
    if (bundle.cloud() != dataSet(bundle, source.data).owner())
      return false;
    if (isBatchInput(source.name))
      return source.data == graph.data() &&
             specOf(input.value()) ==
                 TensorSpec{name == kRowWeightsInput ? DType::F32 : DType::I32, {graph.rows()}};
    return isPerRow(input.value());
  }

  bool suits(const proto::Output &output) const {
    if (isIndexCheck(output.name()))
      return specOf(output.value()) == TensorSpec{DType::I64, {}};
    if (graph.survey() != proto::NO_SURVEY)
      return false;
    if (TensorSpec spec = specOf(output.value()); output.name() == kClassCountsOutput)
      return spec.dtype == DType::F32 && spec.shape.size() == 2 && spec.shape[0] == 3;
    bool perRow = graph.kind() == Graph::EVAL && !isSummedOutput(output.name());
    return perRow ? isPerRow(output.value()) : isScalar(output.value());
  }

  Status checkInput(const proto::Input &input) {
    NEB_TRY(define(input.value(), Source::Input));
    if (!suits(input))
      return badInput("this cloud cannot supply an input \"{}\" of type {}", input.name(),
                      describe(specOf(input.value())));
    return {};
  }

  Status checkStage(const proto::Stage &stage) {
    if (!stageNames.insert(stage.name()).second)
      return badInput("two stages are named \"{}\"", stage.name());
    for (uint32_t operand : stage.operands())
      if (sourceOf(operand) == Source::None)
        return badInput("stage \"{}\" takes value {} before it exists", stage.name(), operand);
    for (uint32_t result : stage.results())
      NEB_TRY(define(result, Source::Stage));
    for (uint32_t variable : stage.variables())
      if (variable >= size_t(bundle.variables_size()))
        return badInput("stage \"{}\" uses the unknown variable {}", stage.name(), variable);
    return {};
  }

  Status checkOutput(const proto::Output &output) const {
    Source source = sourceOf(output.value());
    if (source != Source::Stage && source != Source::Receive)
      return badInput("output \"{}\" is neither computed nor received", output.name());
    if (!suits(output))
      return badInput("output \"{}\" cannot have type {}", output.name(),
                      describe(specOf(output.value())));
    return {};
  }

  Status checkTransfers(const google::protobuf::RepeatedPtrField<proto::Transfer> &transfers) {
    // A message has all that one stage sends to one cloud. Its receiver knows only the tensors.
    std::map<uint32_t, const proto::Stage *> writers;
    for (const proto::Stage &stage : graph.stages())
      for (uint32_t result : stage.results())
        writers[result] = &stage;
    std::map<std::pair<CloudId, const void *>, size_t> bytes;
    for (const proto::Transfer &transfer : transfers) {
      if (!transferIds.insert(transfer.id()).second ||
          !findLink(bundle, bundle.cloud(), transfer.peer()))
        return badInput("transfer {} is repeated or crosses no link", transfer.id());
      const void *message = writers[transfer.value()];
      size_t &total = bytes[{transfer.peer(), message ? message : &transfer}];
      total += specOf(transfer.value()).bytes();
      if (total > kMaxTransferBytes)
        return badInput("one message would carry more than {} bytes over a link; use a stronger "
                        "codec, more micro-batches or another cut",
                        kMaxTransferBytes);
    }
    return {};
  }

  const proto::Bundle &bundle;
  const Graph &graph;
  std::vector<Source> sources;
  std::set<std::string_view> stageNames;
  std::set<uint32_t> transferIds;
};

/// The buckets' per-row outputs of one name go into one tensor.
Status checkPredictions(const proto::Bundle &bundle) {
  std::map<std::string_view, std::pair<int, int>> forms;
  for (const Graph &graph : bundle.graphs()) {
    for (const proto::Output &output : graph.outputs()) {
      if (graph.kind() != Graph::EVAL || isSummedOutput(output.name()) ||
          isIndexCheck(output.name()))
        continue;
      proto::TensorType type = graph.values(int(output.value()));
      std::pair<int, int> form(type.dtype(), type.shape_size());
      if (forms.try_emplace(output.name(), form).first->second != form)
        return badInput("output \"{}\" differs in type or rank between buckets", output.name());
      type.set_shape(0, int64_t(dataSet(bundle, graph.data()).eval().rows()));
      NEB_TRY(checkType(type));
    }
  }
  return {};
}

Status checkUpdates(const proto::Bundle &bundle) {
  std::set<std::pair<int64_t, int64_t>> ranges;
  for (const Graph &graph : bundle.graphs()) {
    if (graph.kind() != Graph::UPDATE || graph.survey() != proto::NO_SURVEY)
      continue;
    auto [first, last] = stepsOf(graph);
    if (last < first)
      return badInput("an update graph runs from step {} to step {}", first, last);
    if (int64_t period = std::max<int64_t>(graph.period(), 1);
        std::min(graph.offset(), graph.delay()) < 0 ||
        std::max(graph.offset(), graph.delay()) >= period)
      return badInput("an update graph's offset or delay is not within its period");
    if (graph.period() <= 1)
      ranges.emplace(first, last);
  }
  int64_t covered = 0;
  for (auto [first, last] : ranges)
    if (first - 1 <= covered)
      covered = std::max(covered, last);
  if (covered < INT64_MAX)
    return badInput("needs at least one update graph for every step, and step {} has none",
                    covered + 1);
  return {};
}

Status checkGraphs(const proto::Bundle &bundle) {
  for (int index = 0; const Graph &graph : bundle.graphs()) {
    if (Status status = GraphChecker(bundle, graph).check(); !status)
      return badInput("graph {}: {}", index, status.error().message);
    ++index;
  }
  NEB_TRY(checkUpdates(bundle));
  return checkPredictions(bundle);
}

} // namespace

Status checkBundle(const proto::Bundle &bundle) {
  if (bundle.in_flight() == 0 || bundle.in_flight() > kMaxInFlight)
    return badInput("in_flight must be from 1 to {}, not {}", kMaxInFlight, bundle.in_flight());
  RunSettings settings;
  for (const auto &[key, text] : bundle.settings())
    NEB_TRY(setRunSetting(settings, key, text));
  NEB_TRY(checkClouds(bundle));
  NEB_TRY(checkLinks(bundle));
  NEB_TRY(checkVariables(bundle));
  NEB_TRY(checkDataSets(bundle));
  NEB_TRY(checkGraphs(bundle));
  return checkLayout(bundle);
}

} // namespace neb
