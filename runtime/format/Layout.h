// How a cloud's work is dealt out to its processes, and which data sets a job has.
#pragma once

#include "runtime/format/BundleFile.h"

#include <algorithm>
#include <optional>

namespace neb {

/// A rank is a process with one device. The devices of a replica have consecutive ranks, so that a
/// launcher puts them on one machine.
struct Layout {
  explicit Layout(const proto::Bundle &bundle)
      : devices(std::max(bundle.in_flight_by_device_size(), 1)),
        replicas(std::max(bundle.replicas(), 1U)) {}

  size_t ranks() const { return devices * replicas; }
  size_t rankOf(size_t replica, size_t device) const { return replica * devices + device; }
  size_t replicaOf(size_t rank) const { return rank / devices; }
  size_t deviceOf(size_t rank) const { return rank % devices; }

  /// Where in its bundle a device's compiled stages lie.
  std::filesystem::path programFolder(size_t device) const {
    std::filesystem::path folder = kBundleProgramFolder;
    return devices == 1 ? folder : folder / std::to_string(device);
  }

  size_t devices;
  size_t replicas;
};

inline size_t dataSetCount(const proto::Bundle &bundle) { return 1 + bundle.further_data_size(); }

inline const proto::Data &dataSet(const proto::Bundle &bundle, size_t index) {
  return index == 0 ? bundle.data() : bundle.further_data(int(index - 1));
}

inline std::vector<size_t> dataSetsOwnedBy(const proto::Bundle &bundle, CloudId cloud) {
  std::vector<size_t> owned;
  for (size_t index = 0; index < dataSetCount(bundle); ++index)
    if (dataSet(bundle, index).owner() == cloud)
      owned.push_back(index);
  return owned;
}

/// The data sets whose rows go side by side with those of `first`.
inline std::vector<size_t> dataSetsPairedWith(const proto::Bundle &bundle, size_t first) {
  std::vector<size_t> paired;
  for (size_t index = first + 1; index < dataSetCount(bundle); ++index)
    if (const proto::Data &data = dataSet(bundle, index);
        data.has_paired_with() && data.paired_with() == first)
      paired.push_back(index);
  return paired;
}

/// Where a data set lies within the data of its owner, which may have others.
inline std::filesystem::path dataSetFolder(const proto::Bundle &bundle, size_t index,
                                           const std::filesystem::path &ownersData) {
  const proto::Data &data = dataSet(bundle, index);
  return dataSetsOwnedBy(bundle, data.owner()).size() > 1 ? ownersData / data.name() : ownersData;
}

/// A tensor or an axis, as its data set names it.
struct DataName {
  size_t data = 0;
  std::string name;
};

/// What `graph` means by the name of an input or an axis.
inline DataName resolveDataName(const proto::Bundle &bundle, const proto::Graph &graph,
                                const std::string &name) {
  for (size_t index : dataSetsPairedWith(bundle, graph.data()))
    if (std::string prefix = dataSet(bundle, index).name() + "/"; name.starts_with(prefix))
      return {index, name.substr(prefix.size())};
  return {graph.data(), name};
}

/// The first and the last step in which an UPDATE graph may run.
inline std::pair<int64_t, int64_t> stepsOf(const proto::Graph &update) {
  int64_t first = update.first_step(), last = update.last_step();
  return {std::max<int64_t>(first, 1), last != 0 ? last : first != 0 ? first : INT64_MAX};
}

/// Whether an UPDATE graph runs in `step`, or with a delay starts there.
inline bool isUpdateDue(const proto::Graph &graph, int64_t step, int64_t lastStep) {
  auto [first, last] = stepsOf(graph);
  return graph.kind() == proto::Graph::UPDATE && graph.survey() == proto::NO_SURVEY &&
         first <= step && step <= last &&
         (step == lastStep || step % std::max<int64_t>(graph.period(), 1) == graph.offset());
}

/// Parts of `checkBundle`. The second needs graphs that have passed the rest.
Status checkDataSets(const proto::Bundle &bundle);
Status checkLayout(const proto::Bundle &bundle);

} // namespace neb
