#include "bundle/Linking.h"

using namespace mlir;

namespace neb::bundle {

void addLink(const job::Job &job, const job::Link &link, const Codec &backward, ModuleOp module) {
  auto ops = OpBuilder::atBlockBegin(module.getBody());
  auto op = LinkOp::create(ops, module.getLoc(), job.clouds[link.first].name,
                           job.clouds[link.second].name, nullptr, nullptr, "none", backward.str(),
                           nullptr);
  if (link.bandwidth)
    op.setBandwidthAttr(ops.getF64FloatAttr(link.bandwidth->bitsPerSecond));
  if (link.roundTrip)
    op.setRttAttr(ops.getF64FloatAttr(link.roundTrip->count()));
}

Compilation gatherParts(const job::Job &job, std::vector<Compilation> parts,
                        OwningOpRef<ModuleOp> module) {
  Compilation whole{job, {}, parts.back().batching, parts.front().weights, std::move(module)};
  for (const Compilation &part : parts) {
    llvm::append_range(whole.data, part.data);
    for (const std::string &note : part.notes)
      if (!llvm::is_contained(whole.notes, note))
        whole.notes.push_back(note);
  }
  whole.parts = std::move(parts);
  return whole;
}

} // namespace neb::bundle
