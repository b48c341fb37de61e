// A module's clouds and links by number, for questions that are asked many times.
#pragma once

#include "ir/Ops.h"

namespace neb {

/// Each device of a cloud counts as a cloud here.
class Topology {
public:
  explicit Topology(mlir::ModuleOp module);

  int indexOf(llvm::StringRef cloud) const { return indices.at(cloud); }
  int indexOf(CloudOp cloud) const { return indexOf(cloud.getName()); }
  /// The first device of the job's cloud that `cloud` is in.
  int siteOf(int cloud) const { return sites[cloud]; }
  std::optional<int> linkBetween(int first, int second) const;

  /// A number for one direction of the link between two clouds. All devices of two sites share
  /// theirs, but inside a site each pair has its own.
  int laneOf(int source, int target) const;

  /// The clouds on a shortest chain of links, both ends included; empty if there is none.
  llvm::SmallVector<int> findPath(int source, int target) const;

  llvm::SmallVector<CloudOp> clouds;
  llvm::SmallVector<LinkOp> links;

private:
  llvm::StringMap<int> indices;
  llvm::SmallVector<int> sites;
  std::vector<std::optional<int>> linksOfSites;
};

} // namespace neb
