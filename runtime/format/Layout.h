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

inline std::optional<size_t> dataSetOwnedBy(const proto::Bundle &bundle, CloudId cloud) {
  for (size_t index = 0; index < dataSetCount(bundle); ++index)
    if (dataSet(bundle, index).owner() == cloud)
      return index;
  return std::nullopt;
}

/// Parts of `checkBundle`. The second needs graphs that have passed the rest.
Status checkDataSets(const proto::Bundle &bundle);
Status checkLayout(const proto::Bundle &bundle);

} // namespace neb
