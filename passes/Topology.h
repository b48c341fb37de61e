// A module's devices and links by number, for questions that are asked many times.
#pragma once

#include "ir/Ops.h"

namespace neb {

class Topology {
public:
  explicit Topology(mlir::ModuleOp module);

  int indexOf(llvm::StringRef device) const { return indices.at(device); }
  int indexOf(DeviceOp device) const { return indexOf(device.getName()); }
  /// The first device of the cloud that `device` is in.
  int cloudOf(int device) const { return clouds[device]; }
  std::optional<int> linkBetween(int first, int second) const;

  /// A number for one direction of the link between two devices. All devices of two clouds share
  /// theirs, but inside a cloud each pair has its own.
  int laneOf(int source, int target) const;

  /// The devices on a shortest chain of links, both ends included; empty if there is none.
  llvm::SmallVector<int> findPath(int source, int target) const;

  llvm::SmallVector<DeviceOp> devices;
  llvm::SmallVector<LinkOp> links;

private:
  llvm::StringMap<int> indices;
  llvm::SmallVector<int> clouds;
  std::vector<std::optional<int>> linksOfClouds;
};

} // namespace neb
