#include "ir/Ops.h"

#include <llvm/ADT/TypeSwitch.h>

using namespace mlir;

namespace neb {
namespace {

LogicalResult verifyClouds(Operation *op, SymbolTableCollection &symbols,
                           ArrayRef<Attribute> clouds) {
  for (Attribute cloud : clouds)
    if (cloud && !symbols.lookupNearestSymbolFrom<CloudOp>(op, cast<SymbolRefAttr>(cloud)))
      return op->emitOpError() << "names " << cloud << ", which is not a cloud";
  return success();
}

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

LinkOp findLink(ModuleOp module, StringRef first, StringRef second) {
  if (first == second)
    return {};
  auto siteOf = [&](StringRef name) {
    for (CloudOp cloud : module.getOps<CloudOp>())
      if (cloud.getName() == name)
        return cloud.getSiteName();
    return name;
  };
  first = siteOf(first);
  second = siteOf(second);
  for (LinkOp link : module.getOps<LinkOp>())
    if ((link.getFirst() == first && link.getSecond() == second) ||
        (link.getFirst() == second && link.getSecond() == first))
      return link;
  return {};
}

LogicalResult NebDialect::verifyOperationAttribute(Operation *op, NamedAttribute attribute) {
  if (attribute.getName() == kSegmentAttr) {
    auto segment = dyn_cast<IntegerAttr>(attribute.getValue());
    if (!segment || segment.getValue().isNegative())
      return op->emitOpError() << kSegmentAttr << " must be an integer from zero";
  } else if (attribute.getName() == kPhaseAttr) {
    auto phase = dyn_cast<StringAttr>(attribute.getValue());
    if (!phase || !symbolizePhase(phase))
      return op->emitOpError() << kPhaseAttr << " must name a phase";
  }
  return success();
}

void CloudOp::build(OpBuilder &builder, OperationState &state, StringRef name, DataAccess access) {
  Properties &properties = state.getOrAddProperties<Properties>();
  properties.sym_name = builder.getStringAttr(name);
  properties.access = DataAccessAttr::get(builder.getContext(), access);
}

LogicalResult LinkOp::verify() {
  auto isSecondDevice = [&](CloudOp cloud) { return cloud.getSite() == getFirst(); };
  if (getFirst() == getSecond() && llvm::none_of(getParentOp().getOps<CloudOp>(), isSecondDevice))
    return emitOpError() << "joins a cloud to itself";
  for (StringRef text : {getForward(), getBackward()})
    if (Result<Codec> codec = Codec::parse(text); !codec)
      return emitOpError() << codec.error().message;
  return success();
}

LogicalResult LinkOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyClouds(*this, symbols, {getFirstAttr(), getSecondAttr()});
}

LogicalResult RouteOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return getClouds() ? verifyClouds(*this, symbols, getCloudsAttr().getValue()) : success();
}

LogicalResult LossOp::verify() {
  if (getOutput().has_value() == (getKind() == LossKind::Output))
    return success();
  return emitOpError() << "names an output if, and only if, its kind is output";
}

LogicalResult VariableOp::verify() {
  if (getKind() == VariableKind::Weight && !getTensorType().getElementType().isFloat())
    return emitOpError() << "cannot train " << getTensorType().getElementType();
  return success();
}

LogicalResult VariableOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyClouds(*this, symbols, {getCloudAttr()});
}

LogicalResult ReadOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyAccess(*this, symbols, getResult());
}

LogicalResult WriteOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyAccess(*this, symbols, getValue(),
                      {VariableKind::Weight, VariableKind::State, VariableKind::Accumulator});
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

LogicalResult InputOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyClouds(*this, symbols, {getCloudAttr()});
}

LogicalResult TransferOp::verify() {
  return getSource() == getTarget() ? emitOpError() << "stays in one cloud" : success();
}

LogicalResult TransferOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyClouds(*this, symbols, {getSourceAttr(), getTargetAttr()});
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
  return verifyClouds(*this, symbols, {getCloudAttr()});
}

} // namespace neb
