// What the data's manifest says of a graph's inputs, noted on them for the passes in passes/inputs.
#pragma once

#include "ir/Ops.h"

namespace neb {

/// The label that stands for none.
constexpr int64_t kNoLabel = -100;

/// On an input: a `StoredInput` for each of `train` and `eval` that has data.
constexpr llvm::StringLiteral kStoredAttr = "neb.stored";

/// An input's tensor in one split.
struct StoredInput {
  std::string origin; ///< What messages call the split.
  Shape shape;        ///< Where the input is larger, the runtime pads it.
  /// Its least and greatest integer, if known. Those of labels leave out `kNoLabel`.
  std::optional<std::pair<int64_t, int64_t>> extremes;

  void noteOn(InputOp input, GraphMode mode) const {
    mlir::Builder attributes(input);
    mlir::NamedAttrList fields, splits(input->getAttrOfType<mlir::DictionaryAttr>(kStoredAttr));
    fields.set("origin", attributes.getStringAttr(origin));
    fields.set("shape", attributes.getDenseI64ArrayAttr(shape));
    if (extremes)
      fields.set("extremes", attributes.getDenseI64ArrayAttr({extremes->first, extremes->second}));
    splits.set(stringifyEnum(mode), fields.getDictionary(input.getContext()));
    input->setDiscardableAttr(kStoredAttr, splits.getDictionary(input.getContext()));
  }

  static std::optional<StoredInput> notedOn(InputOp input, GraphMode mode) {
    auto splits = input->getAttrOfType<mlir::DictionaryAttr>(kStoredAttr);
    auto fields = splits ? splits.getAs<mlir::DictionaryAttr>(stringifyEnum(mode)) : nullptr;
    if (!fields)
      return std::nullopt;
    StoredInput stored{fields.getAs<mlir::StringAttr>("origin").str(),
                       Shape(fields.getAs<mlir::DenseI64ArrayAttr>("shape").asArrayRef())};
    if (auto extremes = fields.getAs<mlir::DenseI64ArrayAttr>("extremes"))
      stored.extremes = {extremes[0], extremes[1]};
    return stored;
  }
};

/// On the input that says which tokens a masked language model may be asked for: a `MaskRule`.
constexpr llvm::StringLiteral kMaskRuleAttr = "neb.mask_rule";

struct MaskRule {
  llvm::StringRef ids, labels; ///< The inputs that hold the masks that were drawn in preparing.
  double probability = 0;
  int64_t maskId = 0;
  int64_t vocabulary = 0; ///< Random tokens lie below it.

  void noteOn(InputOp input) const {
    mlir::Builder attributes(input);
    input->setDiscardableAttr(kMaskRuleAttr,
                              attributes.getDictionaryAttr({
                                  {"ids", attributes.getStringAttr(ids)},
                                  {"labels", attributes.getStringAttr(labels)},
                                  {"probability", attributes.getF64FloatAttr(probability)},
                                  {"mask_id", attributes.getI64IntegerAttr(maskId)},
                                  {"vocabulary", attributes.getI64IntegerAttr(vocabulary)},
                              }));
  }

  static std::optional<MaskRule> notedOn(InputOp input) {
    auto fields = input->getAttrOfType<mlir::DictionaryAttr>(kMaskRuleAttr);
    if (!fields)
      return std::nullopt;
    return MaskRule{fields.getAs<mlir::StringAttr>("ids"), fields.getAs<mlir::StringAttr>("labels"),
                    fields.getAs<mlir::FloatAttr>("probability").getValueAsDouble(),
                    fields.getAs<mlir::IntegerAttr>("mask_id").getInt(),
                    fields.getAs<mlir::IntegerAttr>("vocabulary").getInt()};
  }
};

} // namespace neb
