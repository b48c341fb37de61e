#include "ir/RowAxes.h"
#include "passes/Passes.h"
#include "passes/Placement.h"
#include "passes/partition/Placer.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_INSERTTRANSFERSPASS
#include "passes/Passes.h.inc"

namespace {

struct InsertTransfers : impl::InsertTransfersPassBase<InsertTransfers> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    FailureOr<Route> route = readRoute(module);
    if (failed(route))
      return signalPassFailure();
    SymbolTable symbols(module);
    for (GraphOp graph : module.getOps<GraphOp>()) {
      Provenance provenance(graph, symbols);
      RowAxes rowAxes(graph);
      // Earlier segments first, so that a device's later segments find what it has received.
      auto users = llvm::to_vector(llvm::make_pointer_range(*graph.getBody()));
      llvm::erase_if(users, llvm::IsaPred<TransferOp>);
      llvm::sort(users, [](Operation *a, Operation *b) {
        int64_t first = placeOf(a).segment, second = placeOf(b).segment;
        return first == second ? a->isBeforeInBlock(b) : first < second;
      });
      for (Operation *user : users)
        for (OpOperand &operand : user->getOpOperands()) {
          Value value = operand.get();
          if (placeOf(value).segment > placeOf(user).segment) {
            user->emitOpError("uses a value of a later segment");
            return signalPassFailure();
          }
          bool isExact = !bearsCompression(value, provenance);
          operand.set(bringTo(value, placeOf(user).segment, *route, isExact));
          for (Value hop = operand.get(); hop != value && !isExact;) {
            auto transfer = hop.getDefiningOp<TransferOp>();
            transfer.setRowStride(rowAxes[value]);
            hop = transfer.getInput();
          }
        }
    }
  }
};

} // namespace
} // namespace neb
