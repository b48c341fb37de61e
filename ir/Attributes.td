// The dialect's own attributes.

#ifndef NEB_ATTRIBUTES_TD
#define NEB_ATTRIBUTES_TD

include "ir/Base.td"
include "mlir/IR/AttrTypeBase.td"

class Neb_Attr<string name, string keyword> : AttrDef<Neb_Dialect, name> {
  let mnemonic = keyword;
  let assemblyFormat = "`<` struct(params) `>`";
}

def Neb_CodecParameter : AttrOrTypeParameter<"::neb::Codec", "codec"> {
  let defaultValue = "::neb::Codec{.automatic = true}";
  let parser = "::neb::parseCodec($_parser)";
  let printer = "$_printer.printString($_self.str())";
}

def Neb_CodecsAttr : Neb_Attr<"Codecs", "codecs"> {
  let summary = "A link's codecs from a step on, each as a job writes it; one that is left out is `auto`";
  let parameters = (ins Neb_CodecParameter:$forward, Neb_CodecParameter:$backward,
                        DefaultValuedParameter<"int64_t", "0">:$from_step);
}

def Neb_PrecisionAttr : Neb_Attr<"Precision", "precision"> {
  let summary = "The arithmetic that the job asks for in matrix products: `fp32`, `tf32`, `bf16` or `int8`";
  let parameters = (ins "::neb::Precision":$value);
  let assemblyFormat = "`<` custom<Precision>($value) `>`";
}

def Neb_PlaceAttr : Neb_Attr<"Place", "place"> {
  let summary = "An op's segment of the route and, for a gradient op, its phase";
  let parameters = (ins "unsigned":$segment,
                        DefaultValuedParameter<"::neb::Phase", "::neb::Phase::Forward">:$phase);
  let assemblyFormat = "`<` $segment (`,` $phase^)? `>`";
}

def Neb_FactorAttr : Neb_Attr<"Factor", "factor"> {
  let summary = "Which part of which of the model's matrices an added weight is, and that matrix's shape";
  let parameters = (ins "::neb::FactorRole":$role, StringRefParameter<>:$of, "int64_t":$rows,
                        "int64_t":$columns);
}

def Neb_BoundsAttr : Neb_Attr<"Bounds", "bounds"> {
  let summary = "The least and greatest index into `subject`, and one more value that is allowed";
  let parameters = (ins "int64_t":$least, "int64_t":$most, StringRefParameter<>:$subject,
                        OptionalParameter<"std::optional<int64_t>">:$ignored);
}

def Neb_StoredAttr : Neb_Attr<"Stored", "stored"> {
  let summary = "An input's tensor in one split of the data";
  let description = [{
    Messages call the split `origin`. Where the input is larger than `shape`, the runtime pads it.
    `least` and `most` are its extreme integers, if known; those of labels leave out "no label".
  }];
  let parameters = (ins StringRefParameter<>:$origin, "::mlir::DenseI64ArrayAttr":$shape,
                        OptionalParameter<"std::optional<int64_t>">:$least,
                        OptionalParameter<"std::optional<int64_t>">:$most);
}

def Neb_MaskRuleAttr : Neb_Attr<"MaskRule", "mask_rule"> {
  let summary = "How a masked language model's tokens are masked";
  let description = [{
    The inputs `ids` and `labels` hold the masks that were drawn in preparing. Random tokens lie
    below `vocabulary`.
  }];
  let parameters = (ins StringRefParameter<>:$ids, StringRefParameter<>:$labels,
                        "::mlir::FloatAttr":$probability, "int64_t":$mask_id, "int64_t":$vocabulary);
}

#endif // NEB_ATTRIBUTES_TD
