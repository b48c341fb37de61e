#include "passes/Topology.h"

#include <deque>

using namespace mlir;

namespace neb {

Topology::Topology(ModuleOp module) {
  for (Operation &op : *module.getBody()) {
    if (auto link = dyn_cast<LinkOp>(op))
      links.push_back(link);
    if (auto cloud = dyn_cast<CloudOp>(op)) {
      indices[cloud.getName()] = clouds.size();
      clouds.push_back(cloud);
    }
  }
  for (CloudOp cloud : clouds)
    sites.push_back(indexOf(cloud.getSiteName()));
  linksOfSites.resize(clouds.size() * clouds.size());
  for (auto [index, link] : llvm::enumerate(links)) {
    size_t first = indexOf(link.getFirst()), second = indexOf(link.getSecond());
    linksOfSites[first * clouds.size() + second] = index;
    linksOfSites[second * clouds.size() + first] = index;
  }
}

std::optional<int> Topology::linkBetween(int first, int second) const {
  return first == second ? std::nullopt
                         : linksOfSites[sites[first] * clouds.size() + sites[second]];
}

int Topology::laneOf(int source, int target) const {
  int count = clouds.size();
  return sites[source] == sites[target] ? source * count + target
                                        : sites[source] * count + sites[target];
}

SmallVector<int> Topology::findPath(int source, int target) const {
  if (linkBetween(source, target))
    return {source, target};
  std::vector<bool> reached(clouds.size());
  reached[source] = true;
  for (std::deque<SmallVector<int>> paths = {{source}}; !paths.empty(); paths.pop_front()) {
    SmallVector<int> path = paths.front();
    if (path.back() == target)
      return path;
    for (int next : llvm::seq<int>(clouds.size())) {
      if (reached[next] || !linkBetween(path.back(), next))
        continue;
      reached[next] = true;
      paths.emplace_back(path).push_back(next);
    }
  }
  return {};
}

} // namespace neb
