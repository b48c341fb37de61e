#include "passes/replicate/Router.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace neb {

void Router::request(ValueRange values, StringRef device, StringRef standsInFor) {
  for (Value value : values) {
    int source = topology.indexOf(deviceOf(value));
    arrived[{value, source}] = sendable[{value, source}] = value;
    paths.push_back({value, topology.findPath(source, topology.indexOf(device)), standsInFor});
  }
}

void Router::relay(Operation *origin, int device, ValueRange values) {
  StringRef name = topology.devices[device].getName();
  StageOp stage =
      buildStage(b, Phase::Norm, cast<StageOp>(origin).getName() + ".through." + name, name,
                 get(values, name), [](ValueRange arguments) { return Values(arguments); });
  for (auto [value, result] : llvm::zip(values, stage.getResults()))
    sendable[{value, device}] = result;
}

void Router::deliver() {
  for (size_t hop = 1; !paths.empty(); ++hop) {
    llvm::erase_if(paths, [&](const Request &entry) { return entry.path.size() <= hop; });
    llvm::MapVector<std::pair<Operation *, int>, llvm::SetVector<Value>> passing;
    for (const auto &[value, path, standsInFor] : paths)
      if (!sendable.contains({value, path[hop - 1]}) && !arrived.contains({value, path[hop]}))
        passing[{value.getDefiningOp(), path[hop - 1]}].insert(value);
    for (const auto &[place, values] : passing)
      relay(place.first, place.second, values.getArrayRef());
    for (const auto &[value, path, standsInFor] : paths)
      if (Value &copy = arrived[{value, path[hop]}]; !copy) {
        auto transfer = b.create<TransferOp>(sendable.at({value, path[hop - 1]}),
                                             topology.devices[path[hop - 1]].getName(),
                                             topology.devices[path[hop]].getName(), true);
        if (!standsInFor.empty())
          transfer.setStandsInFor(standsInFor);
        copy = transfer;
      }
  }
}

Values Router::get(ValueRange values, StringRef device) const {
  return llvm::map_to_vector(
      values, [&](Value value) { return arrived.at({value, topology.indexOf(device)}); });
}

} // namespace neb
