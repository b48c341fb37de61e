// What frontends note on ops so that `neb-check-indices` can keep every index inside its table.
#pragma once

#include "ir/Ops.h"

namespace neb {

/// Whether `op` is an output with `kBadIndexPrefix`. It stays on the device that computes the
/// index.
inline bool checksIndex(mlir::Operation *op) {
  auto output = llvm::dyn_cast<OutputOp>(op);
  return output && isIndexCheck(output.getName());
}

struct IndexBounds {
  int64_t least = 0, most = 0;
  /// What messages call the thing that is indexed: `the table "words" of 61 entries`.
  std::string subject;
  /// One further value that is allowed, as a loss allows its `ignore_index`.
  std::optional<int64_t> ignored;

  bool allow(int64_t index) const { return (index >= least && index <= most) || index == ignored; }

  /// The message for an index that the shapes alone decide.
  std::string refuseConstant(int64_t index) const {
    return "index " + std::to_string(index) + " is outside " + subject +
           "; if it is a position, the sequence is longer than the model allows";
  }

  void noteOn(ReshapeOp op) const {
    op->setDiscardableAttr(kBoundsAttr,
                           BoundsAttr::get(op.getContext(), least, most, subject, ignored));
  }

  static std::optional<IndexBounds> notedOn(ReshapeOp op) {
    auto noted = op->getAttrOfType<BoundsAttr>(kBoundsAttr);
    if (!noted)
      return std::nullopt;
    return IndexBounds{noted.getLeast(), noted.getMost(), noted.getSubject().str(),
                       noted.getIgnored()};
  }
};

} // namespace neb
