// The rules of Bundle.proto for devices, replicas, data sets and clouds that may be away.
#include "runtime/format/Layout.h"
#include "runtime/format/Limits.h"
#include "support/TensorNames.h"

#include <map>
#include <set>

namespace neb {
namespace {

using proto::Graph;

constexpr size_t kMaxRanks = size_t{1} << 12;

Status checkStage(const proto::Bundle &bundle, const Graph &graph, const proto::Stage &stage) {
  Layout layout(bundle);
  auto specOf = [&](uint32_t value) { return toSpec(graph.values(int(value))); };
  if (stage.device() >= layout.devices || (stage.sliced() && graph.kind() != Graph::UPDATE))
    return badInput("is on an unknown device, or takes slices outside an update");
  if (stage.has_copies_from() &&
      (stage.copies_from() >= layout.devices || stage.copies_from() == stage.device() ||
       !stage.variables().empty() ||
       !std::ranges::equal(stage.operands(), stage.results(), {}, specOf, specOf)))
    return badInput("is not a copy from another device");
  for (uint32_t index : stage.variables()) {
    const proto::Variable &variable = bundle.variables(int(index));
    if (variable.device() != stage.device())
      return badInput("uses \"{}\" of another device", variable.name());
    if (layout.replicas > 1 && variable.kind() == proto::Variable::ACCUMULATOR &&
        variable.type().dtype() != proto::F32)
      return badInput("adds to \"{}\", and replicas sum only F32", variable.name());
  }
  return {};
}

Status checkStages(const proto::Bundle &bundle, const Graph &graph) {
  std::map<uint32_t, uint32_t> devices; ///< By value.
  auto liesOn = [&](const auto &values, uint32_t device) {
    return std::ranges::all_of(values, [&](uint32_t value) {
      return devices.try_emplace(value, device).first->second == device;
    });
  };
  for (const proto::Stage &stage : graph.stages()) {
    if (Status status = checkStage(bundle, graph, stage); !status)
      return badInput("stage \"{}\" {}", stage.name(), status.error().message);
    if (!liesOn(stage.operands(), stage.has_copies_from() ? stage.copies_from() : stage.device()) ||
        !liesOn(stage.results(), stage.device()))
      return badInput("stage \"{}\" takes a value of another device", stage.name());
  }
  return {};
}

Status checkOwner(const proto::Bundle &bundle, size_t index) {
  const proto::Data &data = dataSet(bundle, index);
  if (data.owner() >= uint32_t(bundle.clouds_size()))
    return badInput("the data's owner is not among its {} clouds", bundle.clouds_size());
  // Such names become folders' names, and the prefixes of inputs.
  if (dataSetsOwnedBy(bundle, data.owner()).size() == 1 && !data.has_paired_with())
    return {};
  if (data.name().empty() || data.name()[0] == '.' || data.name().find('/') != std::string::npos)
    return badInput("\"{}\" is not a data set's name", data.name());
  for (size_t other = 0; other < dataSetCount(bundle); ++other)
    if (other != index && dataSet(bundle, other).name() == data.name())
      return badInput("two data sets are named \"{}\"", data.name());
  return {};
}

Status checkPair(const proto::Bundle &bundle, size_t index) {
  const proto::Data &data = dataSet(bundle, index);
  if (data.paired_with() >= index || dataSet(bundle, data.paired_with()).has_paired_with())
    return badInput("data set \"{}\" is paired with none that has graphs", data.name());
  const proto::Data &first = dataSet(bundle, data.paired_with());
  if (data.train().rows() != first.train().rows() || data.eval().rows() != first.eval().rows())
    return badInput("data set \"{}\" has other rows than the one that it is paired with",
                    data.name());
  return {};
}

/// Why the others could not go on without `cloud`, as far as this bundle shows.
std::optional<std::string_view> findTie(const proto::Bundle &bundle, CloudId cloud) {
  int links = 0;
  for (CloudId other = 0; const proto::Cloud &entry : bundle.clouds()) {
    bool isLinked = other != cloud && findLink(bundle, cloud, other);
    links += isLinked;
    if (isLinked && entry.away_after_seconds() > 0)
      return "the cloud that it is linked to may be away too";
    if (entry.has_mirror() && (other == cloud || entry.mirror() == cloud))
      return "it has a mirror, or keeps one";
    ++other;
  }
  if (links != 1)
    return "it does not have exactly one link";
  for (size_t data : dataSetsOwnedBy(bundle, cloud))
    if (dataSet(bundle, data).has_paired_with() || !dataSetsPairedWith(bundle, data).empty())
      return "its data is paired";
  for (const Graph &graph : bundle.graphs()) {
    bool isUpdate = graph.kind() == Graph::UPDATE;
    if (!isUpdate && dataSet(bundle, graph.data()).owner() == cloud)
      continue;
    auto involvesIt = [&](const proto::Transfer &transfer) {
      return bundle.cloud() == cloud || transfer.peer() == cloud;
    };
    if (std::ranges::any_of(graph.sends(), involvesIt) ||
        std::ranges::any_of(graph.receives(), involvesIt))
      return isUpdate ? "it shares an update with another cloud"
                      : "it works on another cloud's data";
  }
  return std::nullopt;
}

/// As that, among data-parallel sites.
std::optional<std::string_view> findTieOfSite(const proto::Bundle &bundle, CloudId site) {
  for (CloudId other = 0; const proto::Cloud &entry : bundle.clouds()) {
    if (entry.has_mirror() || dataSetsOwnedBy(bundle, other).size() != 1)
      return "a cloud has a mirror, or not exactly one data set";
    if (other != site && !findLink(bundle, site, other))
      return "it is not linked to all others";
    ++other;
  }
  return std::nullopt;
}

Status checkAbsences(const proto::Bundle &bundle) {
  auto find = bundle.sites_may_leave() ? findTieOfSite : findTie;
  for (CloudId cloud = 0; const proto::Cloud &entry : bundle.clouds()) {
    double seconds = entry.away_after_seconds();
    if (!(seconds >= 0))
      return badInput("cloud \"{}\" may be away after {} s", entry.name(), seconds);
    if (std::optional<std::string_view> tie =
            seconds > 0 || bundle.sites_may_leave() ? find(bundle, cloud) : std::nullopt)
      return badInput("training cannot go on while cloud \"{}\" is away, as {}", entry.name(),
                      *tie);
    ++cloud;
  }
  return {};
}

} // namespace

Status checkDataSets(const proto::Bundle &bundle) {
  if (dataSetCount(bundle) > kMaxClouds)
    return badInput("has {} data sets, and the limit is {}", dataSetCount(bundle), kMaxClouds);
  for (size_t index = 0; index < dataSetCount(bundle); ++index) {
    const proto::Data &data = dataSet(bundle, index);
    if (data.batch_size() == 0 || data.train().rows() == 0 ||
        (data.has_eval() && data.eval().rows() == 0))
      return badInput("has no batch size, or a split without rows");
    NEB_TRY(checkOwner(bundle, index));
    if (data.has_paired_with()) {
      NEB_TRY(checkPair(bundle, index));
      continue;
    }
    auto hasGraph = [&](Graph::Kind kind) {
      return std::ranges::any_of(bundle.graphs(), [&](const Graph &graph) {
        return graph.kind() == kind && graph.data() == index && graph.survey() == proto::NO_SURVEY;
      });
    };
    if (!hasGraph(Graph::TRAIN))
      return badInput("needs a train graph for each data set");
    if (data.has_eval() && !hasGraph(Graph::EVAL))
      return badInput("has evaluation data and no graph for it");
  }

  std::set<uint32_t> evaluated;
  for (const Graph &graph : bundle.graphs()) {
    if (graph.data() >= dataSetCount(bundle) || dataSet(bundle, graph.data()).has_paired_with())
      return badInput("a graph takes the unknown or paired data set {}", graph.data());
    auto isPerRow = [](const proto::Output &output) {
      return !isSummedOutput(output.name()) && !isIndexCheck(output.name());
    };
    if (graph.kind() == Graph::EVAL && std::ranges::any_of(graph.outputs(), isPerRow))
      evaluated.insert(graph.data());
  }
  if (evaluated.size() > 1)
    return badInput("has predictions for more than one data set");
  return {};
}

Status checkLayout(const proto::Bundle &bundle) {
  Layout layout(bundle);
  if (layout.ranks() > kMaxRanks)
    return badInput("has {} ranks, and the limit is {}", layout.ranks(), kMaxRanks);
  for (uint32_t inFlight : bundle.in_flight_by_device())
    if (inFlight == 0 || inFlight > kMaxInFlight)
      return badInput("in_flight must be from 1 to {}, not {}", kMaxInFlight, inFlight);
  for (const proto::Variable &variable : bundle.variables())
    if (variable.device() >= layout.devices)
      return badInput("variable \"{}\" is on an unknown device", variable.name());
  for (const Graph &graph : bundle.graphs())
    NEB_TRY(checkStages(bundle, graph));
  return checkAbsences(bundle);
}

} // namespace neb
