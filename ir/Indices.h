// What frontends note on ops so that `neb-check-indices` can keep every index inside its table.
#pragma once

#include "ir/Ops.h"

namespace neb {

/// On a `reshape` that changes nothing: the `IndexBounds` that its elements must keep.
constexpr llvm::StringLiteral kBoundsAttr = "neb.bounds";

/// An output with this prefix is an index that is out of bounds, or zero if there is none. The rest
/// of its name says whose bounds those are. It stays in the cloud that computes the index.
constexpr llvm::StringLiteral kBadIndexPrefix = "bad_index/";
/// On such an output of a forward graph: the mode of the graph that is to keep it.
constexpr llvm::StringLiteral kModeAttr = "neb.mode";

inline bool isIndexCheck(mlir::Operation *op) {
  auto output = llvm::dyn_cast<OutputOp>(op);
  return output && output.getName().starts_with(kBadIndexPrefix);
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
    mlir::Builder attributes(op);
    mlir::NamedAttrList fields;
    fields.set("least", attributes.getI64IntegerAttr(least));
    fields.set("most", attributes.getI64IntegerAttr(most));
    fields.set("subject", attributes.getStringAttr(subject));
    if (ignored)
      fields.set("ignored", attributes.getI64IntegerAttr(*ignored));
    op->setDiscardableAttr(kBoundsAttr, fields.getDictionary(op.getContext()));
  }

  static std::optional<IndexBounds> notedOn(ReshapeOp op) {
    auto fields = op->getAttrOfType<mlir::DictionaryAttr>(kBoundsAttr);
    if (!fields)
      return std::nullopt;
    auto ignored = fields.getAs<mlir::IntegerAttr>("ignored");
    return IndexBounds{fields.getAs<mlir::IntegerAttr>("least").getInt(),
                       fields.getAs<mlir::IntegerAttr>("most").getInt(),
                       fields.getAs<mlir::StringAttr>("subject").str(),
                       ignored ? std::optional(ignored.getInt()) : std::nullopt};
  }
};

} // namespace neb
