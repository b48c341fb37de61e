#include "passes/replicate/Link.h"

#include "passes/replicate/Attributes.h"

using namespace mlir;

namespace neb {
namespace {

/// Ends the names of a part's variables and graphs with that of its first cloud.
void qualifyNames(ModuleOp part, int64_t data) {
  mlir::Builder attributes(part);
  auto qualified = [&, cloud = findOp<CloudOp>(part).getName()](StringRef name) {
    return (name + "@" + cloud).str();
  };
  part.walk([&](Operation *op) {
    llvm::TypeSwitch<Operation *>(op)
        .Case([&](VariableOp variable) {
          op->setDiscardableAttr(kStoredNameAttr, variable.getSymNameAttr());
          variable.setSymName(qualified(variable.getName()));
        })
        .Case([&](GraphOp graph) {
          graph.setSymName(qualified(graph.getName()));
          if (graph.getMode() != GraphMode::Update)
            op->setDiscardableAttr(kDataAttr, attributes.getI64IntegerAttr(data));
        })
        .Case<ReadOp, WriteOp, AccumulateOp>(
            [&](auto access) { access.setVariable(qualified(access.getVariable())); });
  });
}

} // namespace

OwningOpRef<ModuleOp> linkModules(ArrayRef<ModuleOp> parts) {
  OwningOpRef<ModuleOp> whole = ModuleOp::create(parts.front()->getLoc());
  whole->getOperation()->setAttrs(parts.front()->getAttrs());
  for (auto [data, original] : llvm::enumerate(parts)) {
    OwningOpRef<ModuleOp> part = ModuleOp(original).clone();
    qualifyNames(*part, data);
    for (Operation &op : llvm::make_early_inc_range(*part->getBody()))
      if (isa<CloudOp, LinkOp, VariableOp, GraphOp>(op))
        op.moveBefore(whole->getBody(), whole->getBody()->end());
  }
  return whole;
}

} // namespace neb
