// module {                                   module {
//   neb.device @a, neb.device @b, neb.link     neb.link
//   module { neb.device @a, @w, @train }  ->   neb.device @a, @"w@a", @"train@a"
//   module { neb.device @b, @w, @train }       neb.device @b, @"w@b", @"train@b"
// }                                          }

#include "passes/Passes.h"
#include "passes/link/Streams.h"

using namespace mlir;

namespace neb {

#define GEN_PASS_DEF_LINKPARTSPASS
#include "passes/Passes.h.inc"

namespace {

/// Ends the names of a part's variables and graphs with that of its cloud.
void qualifyByCloud(ModuleOp part) {
  auto qualified = [cloud = findOp<DeviceOp>(part).getName()](StringRef name) {
    return (name + "@" + cloud).str();
  };
  part.walk([&](Operation *op) {
    llvm::TypeSwitch<Operation *>(op)
        .Case([&](VariableOp variable) {
          variable.setStoredName(variable.getKey());
          variable.setSymName(qualified(variable.getName()));
        })
        .Case([&](GraphOp graph) { graph.setSymName(qualified(graph.getName())); })
        .Case<ReadOp, WriteOp, AccumulateOp>(
            [&](auto access) { access.setVariable(qualified(access.getVariable())); });
  });
}

/// Whether `whole` lacked the device. Otherwise it now has the greater rights and window of the
/// two.
bool mergeDevice(ModuleOp whole, DeviceOp device) {
  auto known = whole.lookupSymbol<DeviceOp>(device.getName());
  if (!known)
    return true;
  known.setAccess(std::max(known.getAccess(), device.getAccess()));
  known.setInFlight(std::max(known.getInFlight().value_or(1), device.getInFlight().value_or(1)));
  known.setRecompute(known.getRecompute() || device.getRecompute());
  known.setSearchedBytes(known.getSearchedBytes() + device.getSearchedBytes());
  known.setSearchedBytesInFlight(known.getSearchedBytesInFlight() +
                                 device.getSearchedBytesInFlight());
  return false;
}

/// Whether `whole` lacked the link. Otherwise it now has the codecs that were planned for it.
bool mergeLink(ModuleOp whole, LinkOp link) {
  for (LinkOp known : whole.getOps<LinkOp>())
    if (known.getFirst() == link.getFirst() && known.getSecond() == link.getSecond()) {
      known.setAllCodecs(link.getAllCodecs());
      known.setAdapts(known.getAdapts() || link.getAdapts());
      return false;
    }
  return true;
}

/// Of a part without data of its own, only the update is left to run by itself.
void dissolve(ModuleOp part, ModuleOp whole, bool hasData) {
  for (Operation &op : llvm::make_early_inc_range(*part.getBody())) {
    bool moves =
        llvm::TypeSwitch<Operation *, bool>(&op)
            .Case([&](DeviceOp device) {
              if (!hasData)
                device.setAccess(DataAccess::Shared);
              return mergeDevice(whole, device);
            })
            .Case([&](LinkOp link) { return mergeLink(whole, link); })
            .Case([&](GraphOp graph) { return hasData || graph.getMode() == GraphMode::Update; })
            .Case([&](ScheduleOp) { return hasData; })
            .Default(llvm::IsaPred<VariableOp>);
    if (moves)
      op.moveBefore(part);
  }
  part.erase();
}

struct LinkParts : impl::LinkPartsPassBase<LinkParts> {
  void runOnOperation() override {
    ModuleOp whole = getOperation();
    SmallVector<ModuleOp> parts(whole.getOps<ModuleOp>());
    bool hasStreams = !findOp<ExchangeOp>(whole);
    for (ModuleOp part : parts) {
      if (graphsOf(part, GraphMode::Update).empty() || (hasStreams && !findOp<LossOp>(part))) {
        emitError(part.getLoc(), "a part is not lowered yet; run neb-lower-parts first");
        return signalPassFailure();
      }
      hasStreams ? qualifyByModel(part, part == parts.back()) : qualifyByCloud(part);
    }
    for (ModuleOp part : parts) {
      bool isConsumer = hasStreams && part == parts.back();
      if (hasStreams && !isConsumer && failed(appendConsumer(part, parts.back())))
        return signalPassFailure();
      dissolve(part, whole, /*hasData=*/!isConsumer);
    }
  }
};

} // namespace
} // namespace neb
