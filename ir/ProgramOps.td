// What surrounds the arithmetic: variables, graphs, stages and transfers.

#ifndef NEB_PROGRAM_OPS_TD
#define NEB_PROGRAM_OPS_TD

include "ir/Attributes.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/IR/SymbolInterfaces.td"

defvar Neb_InModule = HasParent<"::mlir::ModuleOp">;
defvar Neb_TextAttr = DefaultValuedStrAttr<StrAttr, "">;
defvar Neb_ZeroOrMoreAttr = DefaultValuedAttr<Neb_NaturalAttr, "0">;
defvar Neb_UsesSymbols = DeclareOpInterfaceMethods<SymbolUserOpInterface>;

def Neb_VariableOp : Neb_Op<"variable", [Neb_InModule, Symbol, Neb_UsesSymbols]> {
  let summary = "A tensor that outlives a step, stored outside the IR";
  let description = [{
    A `weight` trains and a `frozen` one does not; each lives on one device. A `buffer` is a large
    constant, copied to each device that reads it. The optimizer's `state` is saved with the weights.
    An `accumulator` sums over a step's micro-batches, and the update clears it. The last two start
    at zero, and name in `of` the weight that they serve, if any. An accumulator that is a `total`
    holds one of the loss's sums, or of its scores'. A `table` holds what a survey found of each
    row, and is not saved.

    `storage` says how the values are held: as they are, `rounded` to `bf16`, or as they are
    `with_rounded_copy` beside them. A frozen weight may also be held `as_filed`, in the 16-bit
    `file_type` that the model's file has for it, or in `int8` or `int4`, as the bytes that `unpack`
    takes. State that is `per_block` has one number for each block of its weight's elements.

    With `sharding` `sliced`, each replica keeps only its own slice, and a variable that is a
    `slice_of` another stands for that slice. In a job of several models, `scope` names the model,
    and the symbol starts with `<scope>/`. Where several devices have a copy, each has a symbol of
    its own, and all have one `stored_name`.

    A weight that a rewrite added is a `factor` of one of the model's. It starts `uniform` between
    that bound and its negative, if it has one. A `fresh` weight was drawn at random or is the task's
    head, so it trains in full beside LoRA. `cut_here` marks the first weight after a narrow point
    that was made for a cut. `dispensable` state starts at zero if a run is carried on without it.
  }];
  let arguments = (ins Neb_VariableKind:$kind, SymbolNameAttr:$sym_name,
                       TypeAttrOf<Neb_Tensor>:$type, OptionalAttr<FlatSymbolRefAttr>:$device,
                       OptionalAttr<StrAttr>:$of,
                       DefaultValuedAttr<Neb_Storage, "Storage::Exact">:$storage,
                       DefaultValuedAttr<Neb_Sharding, "Sharding::Replicated">:$sharding,
                       OptionalAttr<FlatSymbolRefAttr>:$slice_of, Neb_TextAttr:$scope,
                       OptionalAttr<StrAttr>:$stored_name, OptionalAttr<Neb_FactorAttr>:$factor,
                       OptionalAttr<Neb_RealAttr>:$uniform, UnitAttr:$fresh, UnitAttr:$cut_here,
                       UnitAttr:$total, OptionalAttr<TypeAttr>:$file_type, UnitAttr:$per_block,
                       UnitAttr:$dispensable);
  let assemblyFormat = [{
    $kind $sym_name (`in` $device^)? (`storage` $storage^)? (`sharding` $sharding^)? attr-dict
    `:` $type
  }];
  let skipDefaultBuilders = 1;
  let builders = [OpBuilder<(ins "VariableKind":$kind, "::llvm::StringRef":$name, "::mlir::Type":$type,
                                 CArg<"::mlir::FlatSymbolRefAttr", "{}">:$device,
                                 CArg<"::mlir::StringAttr", "{}">:$of)>];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// Whether this is one of the model's parameters, trained or not.
    bool isParameter() {
      return getKind() == VariableKind::Weight || getKind() == VariableKind::Frozen;
    }
    /// Whether it holds a parameter's values: as that parameter, or as its rounded copy.
    bool holdsParameter() { return isParameter() || getStorage() == Storage::Rounded; }
    /// Whether it holds what was found of the data, by a survey or at a link. Of all state, only
    /// that serves no weight.
    bool describesData() {
      return getKind() == VariableKind::Table || (getKind() == VariableKind::State && !getOf());
    }
    /// 8 or 4 if its storage packs it, and else 0.
    int getPackedBits() {
      return getStorage() == Storage::Int8 ? 8 : getStorage() == Storage::Int4 ? 4 : 0;
    }
    /// How many of the model's values it stands for.
    int64_t countValues();
    /// Its name in files.
    ::llvm::StringRef getKey() { return getStoredName().value_or(getName()); }
    /// A name in files, as the variable's own model has it.
    ::llvm::StringRef withoutScope(::llvm::StringRef key) {
      return key.drop_front(getScope().empty() ? 0 : getScope().size() + 1);
    }
    ::mlir::RankedTensorType getTensorType() {
      return ::llvm::cast<::mlir::RankedTensorType>(getType());
    }
  }];
}

def Neb_ReadOp : Neb_Op<"read", [Pure, Neb_UsesSymbols]> {
  let summary = "A variable's value as the stage starts";
  let arguments = (ins FlatSymbolRefAttr:$variable);
  let results = (outs Neb_Tensor:$result);
  let assemblyFormat = "$variable attr-dict `:` type($result)";
}

class Neb_StoreOp<string mnemonic> : Neb_Op<mnemonic, [Neb_UsesSymbols]> {
  let arguments = (ins Neb_Tensor:$value, FlatSymbolRefAttr:$variable);
  let assemblyFormat = "$value `to` $variable attr-dict `:` type($value)";
}

def Neb_WriteOp : Neb_StoreOp<"write"> {
  let summary = "Replaces a variable's value; what was read from it before stays as it was";
}

def Neb_AccumulateOp : Neb_StoreOp<"accumulate"> {
  let summary = "Adds to an accumulator";
}

def Neb_GraphOp : Neb_Op<"graph",
    [Neb_InModule, Symbol, IsolatedFromAbove, SingleBlock, NoTerminator, NoRegionArguments]> {
  let summary = "An acyclic computation";
  let description = [{
    A `forward` graph is the model as imported, for one bucket: `rows` rows, and a size for each
    symbolic axis in `lengths`. It becomes a `train` and an `eval` graph, which run once for each
    micro-batch of that bucket, on rows of data set number `data`. A step takes the `train` graphs
    with the greatest `first_step` that it has reached. `share` is the part of all micro-batches
    that this bucket is expected to run, and `fill` the part of its tokens that are not padding.

    An `update` graph runs once in each step from `first_step` to `last_step`. With a `period` it
    runs only in the steps that leave the remainder `offset`, and in the run's last. With a `delay`,
    training goes on beside it, and only its stages that yield wait for so many steps to end. Its
    other stages may store nothing.

    A `survey` graph runs once for each micro-batch of the rows that its `survey` names, and notes
    something of each row in an accumulator. The `tally` graphs of that survey then run once.
  }];
  let arguments = (ins Neb_GraphMode:$mode, SymbolNameAttr:$sym_name,
                       DefaultValuedAttr<I64Attr, "0">:$rows,
                       OptionalAttr<DictionaryAttr>:$lengths,
                       DefaultValuedAttr<I64Attr, "0">:$first_step,
                       OptionalAttr<Neb_CountAttr>:$last_step, Neb_ZeroOrMoreAttr:$period,
                       Neb_ZeroOrMoreAttr:$data, OptionalAttr<Neb_RealAttr>:$share,
                       OptionalAttr<Neb_SurveyKind>:$survey,
                       DefaultValuedAttr<Neb_RealAttr, "1.0">:$fill, Neb_ZeroOrMoreAttr:$offset,
                       Neb_ZeroOrMoreAttr:$delay);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$mode $sym_name (`of` $survey^)? attr-dict-with-keyword $region";
  let skipDefaultBuilders = 1;
  let builders = [OpBuilder<(ins "GraphMode":$mode, "::llvm::StringRef":$name,
                                 CArg<"int64_t", "0">:$rows,
                                 CArg<"::mlir::DictionaryAttr", "{}">:$lengths)>];
  let extraClassDeclaration = [{
    /// Whether it runs alone, and not for each micro-batch.
    bool runsOnce() { return getMode() == GraphMode::Update || getMode() == GraphMode::Tally; }
    /// The input or output of this name, or null.
    InputOp findInput(::llvm::StringRef name);
    OutputOp findOutput(::llvm::StringRef name);
  }];
}

def Neb_InputOp : Neb_Op<"input", [HasParent<"GraphOp">, Neb_UsesSymbols]> {
  let summary = "A tensor that the runtime provides";
  let description = [{
    `data` and `mask` come from the data file, and only a mask may leave the clouds that may hold
    the data. `batch` is one of the `row_*` inputs that the data's owner makes. A `setting` is a
    run-time scalar that every cloud knows. An integer input's values must be below `limit`.
    An input stays when nothing uses it, until stages are outlined.

    A graph that takes several data sets side by side counts them in `paired`, from zero. The devices'
    own access speaks of only one data set, so there each input names the clouds that are its
    `holders`, the owner first. `in_train` and `in_eval` say what the data's manifest says of it.
    An input with a `mask_rule` tells which tokens a masked language model may be asked for.
  }];
  let arguments = (ins Neb_InputRole:$role, StrAttr:$name, OptionalAttr<FlatSymbolRefAttr>:$device,
                       OptionalAttr<I64Attr>:$limit, Neb_ZeroOrMoreAttr:$paired,
                       OptionalAttr<StrArrayAttr>:$holders, OptionalAttr<Neb_StoredAttr>:$in_train,
                       OptionalAttr<Neb_StoredAttr>:$in_eval, OptionalAttr<Neb_MaskRuleAttr>:$mask_rule);
  let skipDefaultBuilders = 1;
  let builders = [OpBuilder<(ins "::mlir::Type":$type, "InputRole":$role, "::llvm::StringRef":$name,
                                 CArg<"::mlir::FlatSymbolRefAttr", "{}">:$device)>];
  let extraClassDeclaration = [{
    /// The cloud that owns it, if it names its holders.
    std::optional<::llvm::StringRef> getOwnerName();
    bool mayBeOn(DeviceOp device);
    StoredAttr getStored(GraphMode mode) {
      return mode == GraphMode::Train ? getInTrainAttr() : getInEvalAttr();
    }
  }];
  let results = (outs Neb_Tensor:$result);
  let assemblyFormat = "$role $name (`in` $device^)? attr-dict `:` type($result)";
}

def Neb_OutputOp : Neb_Op<"output", [HasParent<"GraphOp">]> {
  let summary = "Hands a tensor to the runtime, on the device that holds it";
  let description = "In a `forward` graph, it may be meant `for` only the `train` or the `eval` graph.";
  let arguments = (ins StrAttr:$name, Neb_Tensor:$value,
                       DefaultValuedAttr<Neb_GraphMode, "GraphMode::Forward">:$mode);
  let assemblyFormat = "$name $value (`for` $mode^)? attr-dict `:` type($value)";
}

def Neb_WholeBatchOp : Neb_Op<"whole_batch", [Pure, AllElementTypesMatch<["input", "result"]>]> {
  let summary = "The rows of `input` in all micro-batches of the batch";
  let description = [{
    Row `i` stands at `first + places[i]`, unless that place is negative. Rows that the batch lacks
    are zeros. Ops with one `table` number stand for the same tensor.

    Every micro-batch thus computes the whole batch's loss, and counts its own share of it. Only its
    own rows take a gradient, which `factor`, the inverse of that share, makes whole again.
  }];
  let arguments = (ins Neb_FloatTensor:$input, Neb_KeyTensor:$places, Neb_FloatTensor:$factor,
                       I64Attr:$table, Neb_ZeroOrMoreAttr:$first);
  let results = (outs Neb_FloatTensor:$result);
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}

def Neb_AtStartOp : Neb_Op<"at_start", [Pure, AllTypesMatch<["input", "result"]>]> {
  let summary = "What each row of `input` was with the starting weights, and without dropout";
  let description = "`numbers` says where each row stands in its split. It passes no gradient on.";
  let arguments = (ins Neb_FloatTensor:$input, Neb_KeyTensor:$numbers, I64Attr:$table);
  let results = (outs Neb_FloatTensor:$result);
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}

def Neb_TransferOp : Neb_Op<"transfer",
    [Pure, HasParent<"GraphOp">, SameOperandsAndResultType, Neb_UsesSymbols]> {
  let summary = "Sends a tensor over a link; the only op that changes device";
  let description = [{
    An `exact` transfer takes no codec. Any other knows its `row_stride`, if it has rows; see
    `ir/RowAxes.h`. A transfer of a stream `carries` the consumer's input of that name, and has its
    `limit`. `bits`, if not zero, is what each element is expected to take on the wire. One that
    `stands_in_for` a cloud crosses only while that is away, and otherwise gives zeros.
  }];
  let arguments = (ins Neb_Tensor:$input, FlatSymbolRefAttr:$source, FlatSymbolRefAttr:$target,
                       UnitAttr:$exact, Neb_ZeroOrMoreAttr:$row_stride, Neb_TextAttr:$carries,
                       Neb_ZeroOrMoreAttr:$limit, DefaultValuedAttr<Neb_RealAttr, "0.0">:$bits,
                       Neb_TextAttr:$stands_in_for);
  let results = (outs Neb_Tensor:$result);
  let assemblyFormat = "$input `from` $source `to` $target attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Neb_StageOp : Neb_Op<"stage",
    [HasParent<"GraphOp">, IsolatedFromAbove, SingleBlockImplicitTerminator<"YieldOp">,
     Neb_UsesSymbols]> {
  let summary = "The work that one device does at once, when its operands have arrived";
  let description = [{
    A stage has the same name in every bucket. Of the stages that are ready, the one with the
    lowest `priority` runs first. One that `yields` also waits until no other kind is left in its
    cloud. A stage stores to a variable only after all its reads of it. Each replica runs a `sliced`
    stage on its own slices. `seconds` is the predicted time of one run.

    The tensors of a `frozen` stage have the rows outermost, and each row of its results depends on
    that row of its operands alone, in every step alike. So a row's results may be kept.
  }];
  let arguments = (ins Neb_Phase:$phase, StrAttr:$name, FlatSymbolRefAttr:$device,
                       Variadic<Neb_Tensor>:$inputs, DefaultValuedAttr<I64Attr, "0">:$priority,
                       UnitAttr:$yields, UnitAttr:$sliced, UnitAttr:$frozen,
                       DefaultValuedAttr<Neb_RealAttr, "0.0">:$seconds);
  let results = (outs Variadic<Neb_Tensor>:$results);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    $phase $name `in` $device ` ` `(` $inputs `)` attr-dict `:` functional-type($inputs, $results)
    $region
  }];
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    /// The variables that the stage reads or stores to, each once, in order of first mention.
    ::llvm::SmallVector<::mlir::FlatSymbolRefAttr> getVariables();
  }];
}

def Neb_YieldOp : Neb_Op<"yield", [Pure, Terminator, HasParent<"StageOp">]> {
  let summary = "A stage's results";
  let arguments = (ins Variadic<Neb_Tensor>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
  let builders = [OpBuilder<(ins), [{ build($_builder, $_state, ::mlir::ValueRange()); }]>];
}

#endif // NEB_PROGRAM_OPS_TD
