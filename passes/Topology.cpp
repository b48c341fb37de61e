#include "passes/Topology.h"

#include <deque>

using namespace mlir;

namespace neb {

Topology::Topology(ModuleOp module) {
  for (Operation &op : *module.getBody()) {
    if (auto link = dyn_cast<LinkOp>(op))
      links.push_back(link);
    if (auto device = dyn_cast<DeviceOp>(op)) {
      indices[device.getName()] = devices.size();
      devices.push_back(device);
    }
  }
  for (DeviceOp device : devices)
    clouds.push_back(indexOf(device.getCloudName()));
  linksOfClouds.resize(devices.size() * devices.size());
  for (auto [index, link] : llvm::enumerate(links)) {
    size_t first = indexOf(link.getFirst()), second = indexOf(link.getSecond());
    linksOfClouds[first * devices.size() + second] = index;
    linksOfClouds[second * devices.size() + first] = index;
  }
}

std::optional<int> Topology::linkBetween(int first, int second) const {
  return first == second ? std::nullopt
                         : linksOfClouds[clouds[first] * devices.size() + clouds[second]];
}

int Topology::laneOf(int source, int target) const {
  int count = devices.size();
  return clouds[source] == clouds[target] ? source * count + target
                                          : clouds[source] * count + clouds[target];
}

SmallVector<int> Topology::findPath(int source, int target) const {
  if (linkBetween(source, target))
    return {source, target};
  std::vector<bool> reached(devices.size());
  reached[source] = true;
  for (std::deque<SmallVector<int>> paths = {{source}}; !paths.empty(); paths.pop_front()) {
    SmallVector<int> path = paths.front();
    if (path.back() == target)
      return path;
    for (int next : llvm::seq<int>(devices.size())) {
      if (reached[next] || !linkBetween(path.back(), next))
        continue;
      reached[next] = true;
      paths.emplace_back(path).push_back(next);
    }
  }
  return {};
}

} // namespace neb
