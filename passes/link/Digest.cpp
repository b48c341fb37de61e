#include "passes/Passes.h"
#include "support/Sha256.h"

#include <mlir/IR/AsmState.h>

using namespace mlir;

namespace neb {

#define GEN_PASS_DEF_DIGESTPASS
#include "passes/Passes.h.inc"

namespace {

struct Digest : impl::DigestPassBase<Digest> {
  void runOnOperation() override {
    Sha256 digest;
    // Printing a variable with no state would name all of the module's values again.
    AsmState state(getOperation(), OpPrintingFlags().useLocalScope().assumeVerified());
    // The codecs of links and the cuts of the route show in the graphs.
    for (Operation &op : *getOperation().getBody()) {
      if (!isa<GraphOp, VariableOp>(op))
        continue;
      std::string text;
      llvm::raw_string_ostream stream(text);
      op.print(stream, state);
      digest.update(text);
    }
    getOperation()->setAttr(kDigestAttr, StringAttr::get(&getContext(), digest.finish()));
  }
};

} // namespace
} // namespace neb
