#include "passes/Passes.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_SPLITDEVICESPASS
#include "passes/Passes.h.inc"

namespace {

struct SplitDevices : impl::SplitDevicesPassBase<SplitDevices> {
  void runOnOperation() override {
    for (CloudOp site : llvm::to_vector(getOperation().getOps<CloudOp>())) {
      int64_t count = site.getDevices();
      if (count == 1)
        continue;
      site.setDevices(1);
      OpBuilder ops(site->getBlock(), std::next(Block::iterator(site)));
      for (int64_t index = 1; index < count; ++index) {
        auto device = cast<CloudOp>(ops.clone(*site));
        device.setSymName((site.getName() + "." + Twine(index)).str());
        device.setSite(site.getName());
        device.setAccess(site.mayHoldData() ? DataAccess::Shared : DataAccess::None);
      }
      LinkOp::create(ops, site.getLoc(), site.getName(), site.getName(), nullptr, nullptr, "none",
                     "none", nullptr);
    }
  }
};

} // namespace
} // namespace neb
