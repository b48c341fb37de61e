// What surrounds the arithmetic: the job, variables, graphs, stages and transfers.

#ifndef NEB_PROGRAM_OPS_TD
#define NEB_PROGRAM_OPS_TD

include "ir/Base.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/IR/SymbolInterfaces.td"

defvar Neb_InModule = HasParent<"::mlir::ModuleOp">;
defvar Neb_UsesSymbols = DeclareOpInterfaceMethods<SymbolUserOpInterface>;

def Neb_CloudOp : Neb_Op<"cloud", [Neb_InModule, Symbol]> {
  let summary = "A cluster that takes a share of the work";
  let description = [{
    With `threads` at zero it uses every core. `memory` is in bytes, for each device. `speed` is a
    multiple of the nominal speed of such a device. A cloud of several `devices` becomes an op for
    each, and all but the first name the first as their `site`.

    The planner sets how many micro-batches may be alive here, `in_flight`, and whether the cloud
    drops its activations and `recompute`s them.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, Neb_DataAccess:$access,
                       DefaultValuedStrAttr<StrAttr, "cpu">:$device,
                       DefaultValuedAttr<I64Attr, "0">:$threads, OptionalAttr<StrAttr>:$target,
                       OptionalAttr<I64Attr>:$memory, OptionalAttr<StrAttr>:$arch,
                       DefaultValuedAttr<Neb_RealAttr, "1.0">:$speed,
                       DefaultValuedAttr<Neb_CountAttr, "1">:$devices,
                       DefaultValuedAttr<Neb_CountAttr, "1">:$replicas,
                       OptionalAttr<FlatSymbolRefAttr>:$site, OptionalAttr<Neb_CountAttr>:$in_flight,
                       UnitAttr:$recompute);
  let assemblyFormat = "$sym_name `data` `=` $access attr-dict";
  let skipDefaultBuilders = 1;
  let builders = [OpBuilder<(ins "::llvm::StringRef":$name, "DataAccess":$access)>];
  let extraClassDeclaration = [{
    bool mayHoldData() { return getAccess() != DataAccess::None; }
    /// The job's name for the cloud that this device is in.
    ::llvm::StringRef getSiteName() { return getSite().value_or(getName()); }
  }];
}

def Neb_LinkOp : Neb_Op<"link", [Neb_InModule, Neb_UsesSymbols]> {
  let summary = "A connection between two clouds";
  let description = [{
    `bandwidth` is in bits a second each way and `rtt` in seconds. Activations take the `forward`
    codec and gradients the `backward` one, whichever way they travel. Each of `phases` gives
    another `forward` and `backward` from its `from_step` on. A link from a cloud to itself joins
    that cloud's devices.
  }];
  let arguments = (ins FlatSymbolRefAttr:$first, FlatSymbolRefAttr:$second,
                       OptionalAttr<Neb_RealAttr>:$bandwidth, OptionalAttr<Neb_RealAttr>:$rtt,
                       DefaultValuedStrAttr<StrAttr, "auto">:$forward,
                       DefaultValuedStrAttr<StrAttr, "auto">:$backward,
                       OptionalAttr<TypedArrayAttrBase<DictionaryAttr, "phases">>:$phases);
  let assemblyFormat = "$first `,` $second attr-dict";
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    Codec getForwardCodec() { return *Codec::parse(getForward()); }
    Codec getBackwardCodec() { return *Codec::parse(getBackward()); }
  }];
}

def Neb_RouteOp : Neb_Op<"route", [Neb_InModule, Neb_UsesSymbols]> {
  let summary = "The clouds that the forward pass visits, and where the model is cut between them";
  let description = [{
    Each visit is a segment. Cut `i` is a pattern, and segment `i + 1` starts at the first weight
    that it selects; an empty pattern gives that segment no weight of its own. A job may pin either
    list, and the partitioner fills in the rest.
  }];
  let arguments = (ins OptionalAttr<FlatSymbolRefArrayAttr>:$clouds,
                       OptionalAttr<StrArrayAttr>:$cuts);
  let assemblyFormat = "(`through` $clouds^)? (`cuts` $cuts^)? attr-dict";
}

def Neb_LossOp : Neb_Op<"loss", [Neb_InModule]> {
  let summary = "What training minimises";
  let description = [{
    `cross_entropy` and `mse` set each forward graph's first output against its input `labels`.
    `output` takes the graph's output of that name as the loss. With `shift_labels`, each position
    predicts the next one's label. With `keep_logits`, evaluation predicts logits, not classes.
    Without `dropout`, training runs the model as evaluation does.
  }];
  let arguments = (ins Neb_LossKind:$kind, OptionalAttr<StrAttr>:$output, UnitAttr:$shift_labels,
                       UnitAttr:$keep_logits, DefaultValuedAttr<BoolAttr, "true">:$dropout);
  let assemblyFormat = "$kind ($output^)? attr-dict";
  let hasVerifier = 1;
}

def Neb_OptimizerOp : Neb_Op<"optimizer", [Neb_InModule]> {
  let summary = "How weights are updated, with the arithmetic of `torch.optim`";
  let arguments = (ins Neb_OptimizerKind:$kind,
                       DefaultValuedAttr<Neb_RealAttr, "0.0">:$weight_decay,
                       DefaultValuedAttr<Neb_RealAttr, "0.0">:$momentum,
                       DefaultValuedAttr<Neb_RealAttr, "0.9">:$beta1,
                       DefaultValuedAttr<Neb_RealAttr, "0.999">:$beta2,
                       DefaultValuedAttr<Neb_RealAttr, "1e-8">:$epsilon);
  let assemblyFormat = "$kind attr-dict";
}

def Neb_ScheduleOp : Neb_Op<"schedule", [Neb_InModule]> {
  let summary = "How many micro-batches make a full batch, and the order of their stages";
  let description = "`in_flight` and `recompute` pin those of every cloud.";
  let arguments = (ins Neb_CountAttr:$micro_batches,
                       DefaultValuedAttr<Neb_ScheduleKind, "ScheduleKind::Auto">:$kind,
                       OptionalAttr<Neb_CountAttr>:$in_flight, OptionalAttr<BoolAttr>:$recompute);
  let assemblyFormat = "($kind^)? attr-dict";
}

def Neb_VariableOp : Neb_Op<"variable", [Neb_InModule, Symbol, Neb_UsesSymbols]> {
  let summary = "A tensor that outlives a step, stored outside the IR";
  let description = [{
    A `weight` trains and a `frozen` one does not; each lives in one cloud. A `buffer` is a large
    constant, copied to each cloud that reads it. The optimizer's `state` is saved with the weights.
    An `accumulator` sums over a step's micro-batches, and the update clears it. The last two start
    at zero, and name in `of` the weight that they serve, if any.
  }];
  let arguments = (ins Neb_VariableKind:$kind, SymbolNameAttr:$sym_name,
                       TypeAttrOf<Neb_Tensor>:$type, OptionalAttr<FlatSymbolRefAttr>:$cloud,
                       OptionalAttr<StrAttr>:$of);
  let assemblyFormat = "$kind $sym_name (`in` $cloud^)? attr-dict `:` $type";
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// Whether this is one of the model's parameters, trained or not.
    bool isParameter() {
      return getKind() == VariableKind::Weight || getKind() == VariableKind::Frozen;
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
    micro-batch of that bucket. The `update` graph runs once a step. A step takes the `train` graphs
    with the greatest `first_step` that it has reached. `share` is the part of all micro-batches
    that this bucket is expected to run.
  }];
  let arguments = (ins Neb_GraphMode:$mode, SymbolNameAttr:$sym_name,
                       DefaultValuedAttr<I64Attr, "0">:$rows,
                       OptionalAttr<DictionaryAttr>:$lengths,
                       DefaultValuedAttr<I64Attr, "0">:$first_step,
                       OptionalAttr<Neb_RealAttr>:$share);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$mode $sym_name attr-dict-with-keyword $region";
  let skipDefaultBuilders = 1;
  let builders = [OpBuilder<(ins "GraphMode":$mode, "::llvm::StringRef":$name,
                                 CArg<"int64_t", "0">:$rows,
                                 CArg<"::mlir::DictionaryAttr", "{}">:$lengths)>];
  let extraClassDeclaration = [{
    /// The input or output of this name, or null.
    InputOp findInput(::llvm::StringRef name);
    OutputOp findOutput(::llvm::StringRef name);
  }];
}

def Neb_InputOp : Neb_Op<"input", [HasParent<"GraphOp">, Neb_UsesSymbols]> {
  let summary = "A tensor that the runtime provides";
  let description = [{
    `data` and `mask` come from the data file, and only a mask may leave the clouds that may hold
    the data. `batch` is `row_weights` or `row_keys`, which the data's owner makes. A `setting` is a
    run-time scalar that every cloud knows. An integer input's values must be below `limit`.
    An input stays when nothing uses it, until stages are outlined.
  }];
  let arguments = (ins Neb_InputRole:$role, StrAttr:$name, OptionalAttr<FlatSymbolRefAttr>:$cloud,
                       OptionalAttr<I64Attr>:$limit);
  let results = (outs Neb_Tensor:$result);
  let assemblyFormat = "$role $name (`in` $cloud^)? attr-dict `:` type($result)";
}

def Neb_OutputOp : Neb_Op<"output", [HasParent<"GraphOp">]> {
  let summary = "Hands a tensor to the runtime, in the cloud that holds it";
  let arguments = (ins StrAttr:$name, Neb_Tensor:$value);
  let assemblyFormat = "$name $value attr-dict `:` type($value)";
}

def Neb_TransferOp : Neb_Op<"transfer",
    [Pure, HasParent<"GraphOp">, SameOperandsAndResultType, Neb_UsesSymbols]> {
  let summary = "Sends a tensor over a link; the only op that changes cloud";
  let description = "An `exact` transfer takes no codec.";
  let arguments = (ins Neb_Tensor:$input, FlatSymbolRefAttr:$source, FlatSymbolRefAttr:$target,
                       UnitAttr:$exact);
  let results = (outs Neb_Tensor:$result);
  let assemblyFormat = "$input `from` $source `to` $target attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Neb_StageOp : Neb_Op<"stage",
    [HasParent<"GraphOp">, IsolatedFromAbove, SingleBlockImplicitTerminator<"YieldOp">,
     Neb_UsesSymbols]> {
  let summary = "The work that one cloud does at once, when its operands have arrived";
  let description = [{
    A stage has the same name in every bucket. Of the stages that are ready, the one with the
    lowest `priority` runs first. One that `yields` also waits until no other kind is left in its
    cloud. A stage stores to a variable only after all its reads of it.
  }];
  let arguments = (ins Neb_Phase:$phase, StrAttr:$name, FlatSymbolRefAttr:$cloud,
                       Variadic<Neb_Tensor>:$inputs, DefaultValuedAttr<I64Attr, "0">:$priority,
                       UnitAttr:$yields);
  let results = (outs Variadic<Neb_Tensor>:$results);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    $phase $name `in` $cloud ` ` `(` $inputs `)` attr-dict `:` functional-type($inputs, $results)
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
