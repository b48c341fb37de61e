#include "ir/Ops.h"
#include "ir/Verify.h"
#include "support/Packed.h"

#include <llvm/ADT/TypeSwitch.h>

using namespace mlir;

namespace neb {
namespace {

/// Checks an access to a variable, which must be of one of `kinds` if any are given.
LogicalResult verifyAccess(Operation *op, SymbolTableCollection &symbols, Value value,
                           ArrayRef<VariableKind> kinds = {}) {
  FlatSymbolRefAttr name = accessedVariable(op);
  auto variable = symbols.lookupNearestSymbolFrom<VariableOp>(op, name);
  if (!variable)
    return op->emitOpError() << "names " << name << ", which is not a variable";
  if (variable.getType() != value.getType())
    return op->emitOpError() << "has type " << value.getType() << ", but " << name << " has "
                             << variable.getType();
  if (!kinds.empty() && !llvm::is_contained(kinds, variable.getKind()))
    return op->emitOpError() << "cannot change " << name << ", whose kind is "
                             << stringifyEnum(variable.getKind());
  return success();
}

template <typename Op>
Op findNamed(GraphOp graph, StringRef name) {
  for (Op op : graph.getOps<Op>())
    if (op.getName() == name)
      return op;
  return {};
}

} // namespace

FlatSymbolRefAttr accessedVariable(Operation *op) {
  return llvm::TypeSwitch<Operation *, FlatSymbolRefAttr>(op)
      .Case<ReadOp, WriteOp, AccumulateOp>([](auto access) { return access.getVariableAttr(); })
      .Default(FlatSymbolRefAttr());
}

SmallVector<GraphOp> graphsOf(ModuleOp module, GraphMode mode) {
  return llvm::filter_to_vector(module.getOps<GraphOp>(),
                                [&](GraphOp graph) { return graph.getMode() == mode; });
}

StringRef deviceOf(Value value) {
  if (auto stage = value.getDefiningOp<StageOp>())
    return stage.getDevice();
  auto transfer = value.getDefiningOp<TransferOp>();
  return transfer ? transfer.getTarget() : StringRef();
}

LogicalResult NebDialect::verifyOperationAttribute(Operation *op, NamedAttribute note) {
  Attribute value = note.getValue();
  std::optional<bool> fits = llvm::StringSwitch<std::optional<bool>>(note.getName())
                                 .Case(kPlaceAttr, isa<PlaceAttr>(value))
                                 .Case(kStartsInAttr, isa<StringAttr>(value))
                                 .Case(kBoundsAttr, isa<BoundsAttr>(value) && isa<ReshapeOp>(op))
                                 .Cases({kZeroTailAttr, kInIntegersAttr},
                                        isa<UnitAttr>(value) && isa<MatmulOp, RoutedMatmulOp>(op))
                                 .Case(kChunkAttr, isa<IntegerAttr>(value))
                                 .Case(kSeedAttr, isa<UnitAttr>(value) && isa<ConstantOp>(op))
                                 .Case(kCodecAttr, isa<UnitAttr>(value))
                                 .Case(kDigestAttr, isa<StringAttr>(value) && isa<ModuleOp>(op))
                                 .Default(std::nullopt);
  if (!fits)
    return op->emitOpError() << "has the unknown attribute " << note.getName();
  return *fits ? success()
               : op->emitOpError() << "cannot have " << note.getName() << " = " << value;
}

void VariableOp::build(OpBuilder &builder, OperationState &state, VariableKind kind, StringRef name,
                       Type type, FlatSymbolRefAttr device, StringAttr of) {
  Properties &properties = state.getOrAddProperties<Properties>();
  properties.kind = VariableKindAttr::get(builder.getContext(), kind);
  properties.sym_name = builder.getStringAttr(name);
  properties.type = TypeAttr::get(type);
  properties.device = device;
  properties.of = of;
}

int64_t VariableOp::countValues() {
  int64_t elements = getTensorType().getNumElements();
  bool isPacked = getPackedBits() && !getTensorType().getElementType().isFloat();
  return isPacked ? unpackedValues(elements, getPackedBits()) : elements;
}

LogicalResult VariableOp::verify() {
  if (getKind() == VariableKind::Weight && !getTensorType().getElementType().isFloat())
    return emitOpError() << "cannot train " << getTensorType().getElementType();
  if (getStorage() == Storage::WithRoundedCopy && getKind() != VariableKind::Weight)
    return emitOpError() << "has a rounded copy, but does not train";
  if (getStorage() == Storage::Rounded && getKind() != VariableKind::Frozen &&
      (getKind() != VariableKind::State || !getOf()))
    return emitOpError() << "is rounded, but is neither frozen nor a weight's copy";
  if ((getStorage() == Storage::AsFiled || getPackedBits()) &&
      (getKind() != VariableKind::Frozen || getTensorType().getRank() < 2))
    return emitOpError() << "is held " << stringifyEnum(getStorage())
                         << ", but is no frozen matrix";
  if (getFileType() ? !getFileType()->isF16() && !getFileType()->isBF16()
                    : getStorage() == Storage::AsFiled)
    return emitOpError() << "needs a file_type of f16 or bf16";
  if (getSharding() == Sharding::Sliced && getKind() != VariableKind::State &&
      getStorage() != Storage::WithRoundedCopy)
    return emitOpError() << "is sliced, but is not for the update alone";
  if (getTotal() && getKind() != VariableKind::Accumulator)
    return emitOpError() << "is a total, but not an accumulator";
  if (!getScope().empty() && !getKey().starts_with((getScope() + "/").str()))
    return emitOpError() << "has a name that does not start with its scope, " << getScopeAttr();
  return success();
}

LogicalResult VariableOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyDevices(*this, symbols, {getDeviceAttr()});
}

LogicalResult ReadOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyAccess(*this, symbols, getResult());
}

LogicalResult WriteOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyAccess(
      *this, symbols, getValue(),
      {VariableKind::Weight, VariableKind::State, VariableKind::Accumulator, VariableKind::Table});
}

LogicalResult AccumulateOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyAccess(*this, symbols, getValue(), VariableKind::Accumulator);
}

void GraphOp::build(OpBuilder &builder, OperationState &state, GraphMode mode, StringRef name,
                    int64_t rows, DictionaryAttr lengths) {
  Properties &properties = state.getOrAddProperties<Properties>();
  properties.mode = GraphModeAttr::get(builder.getContext(), mode);
  properties.sym_name = builder.getStringAttr(name);
  properties.rows = builder.getI64IntegerAttr(rows);
  properties.lengths = lengths;
  state.addRegion()->emplaceBlock();
}

InputOp GraphOp::findInput(StringRef name) { return findNamed<InputOp>(*this, name); }

OutputOp GraphOp::findOutput(StringRef name) { return findNamed<OutputOp>(*this, name); }

void InputOp::build(OpBuilder &builder, OperationState &state, Type type, InputRole role,
                    StringRef name, FlatSymbolRefAttr device) {
  Properties &properties = state.getOrAddProperties<Properties>();
  properties.role = InputRoleAttr::get(builder.getContext(), role);
  properties.name = builder.getStringAttr(name);
  properties.device = device;
  state.addTypes(type);
}

std::optional<StringRef> InputOp::getOwnerName() {
  ArrayAttr holders = getHoldersAttr();
  if (!holders || holders.empty())
    return std::nullopt;
  return cast<StringAttr>(holders[0]).getValue();
}

bool InputOp::mayBeOn(DeviceOp device) {
  return getHolders() ? lists(getHoldersAttr(), device.getCloudName()) : device.mayHoldData();
}

LogicalResult InputOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyDevices(*this, symbols, {getDeviceAttr()});
}

LogicalResult TransferOp::verify() {
  return getSource() == getTarget() ? emitOpError() << "stays on one device" : success();
}

LogicalResult TransferOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyDevices(*this, symbols, {getSourceAttr(), getTargetAttr()});
}

SmallVector<FlatSymbolRefAttr> StageOp::getVariables() {
  SmallVector<FlatSymbolRefAttr> variables;
  DenseSet<Attribute> seen;
  for (Operation &op : *getBody())
    if (FlatSymbolRefAttr name = accessedVariable(&op); name && seen.insert(name).second)
      variables.push_back(name);
  return variables;
}

LogicalResult StageOp::verifyRegions() {
  if (!llvm::equal(getBody()->getArgumentTypes(), getInputs().getTypes()))
    return emitOpError() << "has arguments of other types than its operands";
  if (!llvm::equal(getBody()->getTerminator()->getOperandTypes(), getResultTypes()))
    return emitOpError() << "yields other types than its results";
  DenseSet<Attribute> stored;
  for (Operation &op : *getBody()) {
    FlatSymbolRefAttr variable = accessedVariable(&op);
    if (isa<WriteOp, AccumulateOp>(op))
      stored.insert(variable);
    else if (variable && stored.contains(variable))
      return op.emitOpError() << "reads " << variable << " after its stage has stored to it";
  }
  return success();
}

LogicalResult StageOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyDevices(*this, symbols, {getDeviceAttr()});
}

} // namespace neb
