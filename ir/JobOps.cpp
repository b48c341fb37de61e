#include "ir/Ops.h"
#include "ir/Verify.h"

using namespace mlir;

namespace neb {

LinkOp findLink(ModuleOp module, StringRef first, StringRef second) {
  if (first == second)
    return {};
  auto cloudOf = [&](StringRef name) {
    for (DeviceOp device : module.getOps<DeviceOp>())
      if (device.getName() == name)
        return device.getCloudName();
    return name;
  };
  first = cloudOf(first);
  second = cloudOf(second);
  for (LinkOp link : module.getOps<LinkOp>())
    if ((link.getFirst() == first && link.getSecond() == second) ||
        (link.getFirst() == second && link.getSecond() == first))
      return link;
  return {};
}

void DeviceOp::build(OpBuilder &builder, OperationState &state, StringRef name, DataAccess access) {
  Properties &properties = state.getOrAddProperties<Properties>();
  properties.sym_name = builder.getStringAttr(name);
  properties.access = DataAccessAttr::get(builder.getContext(), access);
}

LogicalResult DeviceOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyDevices(*this, symbols, {getCloudAttr()});
}

SmallVector<CodecsAttr> LinkOp::getAllCodecs() {
  constexpr Codec kAuto{.automatic = true};
  SmallVector<CodecsAttr> all{getCodecs().value_or(CodecsAttr::get(getContext(), kAuto, kAuto, 0))};
  if (ArrayAttr phases = getPhasesAttr())
    llvm::append_range(all, phases.getAsRange<CodecsAttr>());
  return all;
}

void LinkOp::setAllCodecs(ArrayRef<CodecsAttr> all) {
  setCodecsAttr(all.consume_front());
  setPhasesAttr(all.empty() ? ArrayAttr()
                            : ArrayAttr::get(getContext(), llvm::to_vector_of<Attribute>(all)));
}

LogicalResult LinkOp::verify() {
  auto isSecondDevice = [&](DeviceOp device) { return device.getCloud() == getFirst(); };
  if (isInner() && llvm::none_of(getParentOp().getOps<DeviceOp>(), isSecondDevice))
    return emitOpError() << "joins a cloud to itself";
  auto steps = llvm::map_to_vector(getAllCodecs(), [](CodecsAttr c) { return c.getFromStep(); });
  if (steps[0] != 0 || llvm::is_contained(steps, 1) ||
      std::ranges::adjacent_find(steps, std::greater_equal()) != steps.end())
    return emitOpError() << "needs codecs from the start, and phases in order from step 2 on";
  return success();
}

LogicalResult LinkOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyDevices(*this, symbols, {getFirstAttr(), getSecondAttr()});
}

bool DataSetOp::isSharedWith(StringRef cloud) { return lists(getShareWith(), cloud); }

bool DataSetOp::allows(StringRef cloud) {
  return cloud == getOwner() || isSharedWith(cloud) || lists(getTrust(), cloud);
}

LogicalResult DataSetOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyDevices(*this, symbols, {getOwnerAttr()});
}

LogicalResult MirrorOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyDevices(*this, symbols, {getCloudAttr(), getKeeperAttr()});
}

LogicalResult RouteOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return getDevices() ? verifyDevices(*this, symbols, getDevicesAttr().getValue()) : success();
}

LogicalResult LossOp::verify() {
  if (getOutput().has_value() == (getKind() == LossKind::Output))
    return success();
  return emitOpError() << "names an output if, and only if, its kind is output";
}

LogicalResult BatchingOp::verify() {
  if (getTokens().empty() || getTokens().size() != getShares().size())
    return emitOpError() << "needs tokens and a share for each of one or more buckets";
  return success();
}

} // namespace neb
