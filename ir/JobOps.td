// What a job says: its devices, links and data sets, and how to train.

#ifndef NEB_JOB_OPS_TD
#define NEB_JOB_OPS_TD

include "ir/ProgramOps.td"

def Neb_DeviceOp : Neb_Op<"device", [Neb_InModule, Symbol, Neb_UsesSymbols]> {
  let summary = "A processor or card that takes a share of the work";
  let description = [{
    A cloud's first device has the cloud's name, and each further one names that as its `cloud`.
    Among data-parallel clouds, one that only takes a share of another's model names that as its `site`.
    `backend` and `target` are the job's `device` and `target`, and `variant` is the value of that
    backend's own key, such as `arch`.
    With `threads` at zero it uses every core. `memory` is in bytes. `speed` is a multiple of the
    nominal speed of such a device. An exchange with other clouds will take `exchange_factor` bytes
    here for each byte that trains.

    The planner sets how many micro-batches may be alive here, `in_flight`, and whether the device
    drops its activations and `recompute`s them. Its search took the device to need `searched_bytes`,
    and `searched_bytes_in_flight` more for each micro-batch.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, Neb_DataAccess:$access,
                       OptionalAttr<FlatSymbolRefAttr>:$cloud, Neb_TextAttr:$backend,
                       Neb_TextAttr:$target, Neb_TextAttr:$variant, Neb_ZeroOrMoreAttr:$threads,
                       OptionalAttr<Neb_PrecisionAttr>:$precision, OptionalAttr<I64Attr>:$memory,
                       DefaultValuedAttr<Neb_RealAttr, "1.0">:$speed,
                       DefaultValuedAttr<Neb_CountAttr, "1">:$replicas,
                       DefaultValuedAttr<Neb_RealAttr, "0.0">:$exchange_factor,
                       OptionalAttr<Neb_CountAttr>:$in_flight, UnitAttr:$recompute,
                       Neb_ZeroOrMoreAttr:$searched_bytes,
                       Neb_ZeroOrMoreAttr:$searched_bytes_in_flight, Neb_TextAttr:$site);
  let assemblyFormat = "$sym_name `data` `=` $access attr-dict";
  let skipDefaultBuilders = 1;
  let builders = [OpBuilder<(ins "::llvm::StringRef":$name, "DataAccess":$access)>];
  let extraClassDeclaration = [{
    bool mayHoldData() { return getAccess() != DataAccess::None; }
    ::llvm::StringRef getCloudName() { return getCloud().value_or(getName()); }
  }];
}

def Neb_LinkOp : Neb_Op<"link", [Neb_InModule, Neb_UsesSymbols]> {
  let summary = "A connection between two clouds";
  let description = [{
    `bandwidth` is in bits a second each way and `rtt` in seconds. Activations take the `forward`
    codec and gradients the `backward` one, whichever way they travel. Each of `phases` takes the
    place of `codecs` from its step on. One that `adapts` only starts with its codecs, and the runtime
    then chooses their bits. `auto` takes no fewer than `least_bits`. A link from a cloud to itself joins that cloud's devices.
  }];
  let arguments = (ins FlatSymbolRefAttr:$first, FlatSymbolRefAttr:$second,
                       OptionalAttr<Neb_RealAttr>:$bandwidth, OptionalAttr<Neb_RealAttr>:$rtt,
                       OptionalAttr<Neb_CodecsAttr>:$codecs,
                       OptionalAttr<TypedArrayAttrBase<Neb_CodecsAttr, "codecs by step">>:$phases,
                       UnitAttr:$adapts, DefaultValuedAttr<Neb_CountAttr, "4">:$least_bits);
  let assemblyFormat = "$first `,` $second attr-dict";
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// The codecs of the first steps, and then those of each phase.
    ::llvm::SmallVector<CodecsAttr> getAllCodecs();
    void setAllCodecs(::llvm::ArrayRef<CodecsAttr> all);
    bool isInner() { return getFirstAttr() == getSecondAttr(); }
  }];
}

def Neb_DataSetOp : Neb_Op<"data_set", [Neb_InModule, Neb_UsesSymbols]> {
  let summary = "A data set, and the clouds that may receive what is made from it";
  let description = [{
    Graphs number the data sets in their order here. Each step takes `batch_size` of its rows.
    `share_with` and `trust` are the job's. In a `rehearsal` nothing leaves the machine, so a lack of
    trust is no error.
  }];
  let arguments = (ins StrAttr:$name, FlatSymbolRefAttr:$owner,
                       DefaultValuedAttr<Neb_CountAttr, "1">:$batch_size,
                       DefaultValuedAttr<StrArrayAttr, "{}">:$share_with,
                       DefaultValuedAttr<StrArrayAttr, "{}">:$trust, UnitAttr:$rehearsal);
  let assemblyFormat = "$name `in` $owner attr-dict";
  let extraClassDeclaration = [{
    bool isSharedWith(::llvm::StringRef cloud);
    bool allows(::llvm::StringRef cloud);
  }];
}

def Neb_MirrorOp : Neb_Op<"mirror", [Neb_InModule, Neb_UsesSymbols]> {
  let summary = "Another cloud keeps copies of a cloud's checkpoints";
  let arguments = (ins FlatSymbolRefAttr:$cloud, FlatSymbolRefAttr:$keeper);
  let assemblyFormat = "$cloud `to` $keeper attr-dict";
}

def Neb_RouteOp : Neb_Op<"route", [Neb_InModule, Neb_UsesSymbols]> {
  let summary = "The devices that the forward pass visits, and where the model is cut between them";
  let description = [{
    Each visit is a segment. Cut `i` is a pattern, and segment `i + 1` starts at the first weight
    that it selects; an empty pattern gives that segment no weight of its own. A job may pin either
    list, and the partitioner fills in the rest.
  }];
  let arguments = (ins OptionalAttr<FlatSymbolRefArrayAttr>:$devices,
                       OptionalAttr<StrArrayAttr>:$cuts);
  let assemblyFormat = "(`through` $devices^)? (`cuts` $cuts^)? attr-dict";
}

def Neb_LossOp : Neb_Op<"loss", [Neb_InModule]> {
  let summary = "What training minimises";
  let description = [{
    `cross_entropy` and `mse` set each forward graph's first output against the input that `labels`
    names. `output` takes the graph's output of that name as the loss; if that holds each row's sum,
    the output `targets` counts the row's targets. With `shift_labels`, each position predicts the
    next one's label. With `keep_logits`, evaluation predicts logits, not classes. Without `dropout`,
    training runs the model as evaluation does. A job with nothing to evaluate on is `train_only`.
    `scope` names the model that has the loss, if there are several.

    In training, the input `weights` weighs each label's cross-entropy, and the output `penalty`, one
    number for the whole batch, is added to the mean. The outputs in `scores` hold each row's sum of
    something to report. With `counts_classes`, evaluation counts how often each class is the label,
    the prediction, and both.
  }];
  let arguments = (ins Neb_LossKind:$kind, OptionalAttr<StrAttr>:$output, UnitAttr:$shift_labels,
                       UnitAttr:$keep_logits, DefaultValuedAttr<BoolAttr, "true">:$dropout,
                       DefaultValuedStrAttr<StrAttr, "labels">:$labels, Neb_TextAttr:$targets,
                       Neb_TextAttr:$scope, UnitAttr:$train_only, Neb_TextAttr:$weights,
                       Neb_TextAttr:$penalty, DefaultValuedAttr<StrArrayAttr, "{}">:$scores,
                       UnitAttr:$counts_classes);
  let assemblyFormat = "$kind ($output^)? attr-dict";
  let hasVerifier = 1;
}

def Neb_RowsOp : Neb_Op<"rows", [Neb_InModule]> {
  let summary = "How many rows there are, for `neb-add-surveys`";
  let description = [{
    A batch has `batch` rows of this data set. They stand from `first` among the `whole` that all
    data-parallel clouds take together. `digest` tells this data from any other.
  }];
  let arguments = (ins Neb_CountAttr:$train, Neb_NaturalAttr:$eval, Neb_CountAttr:$batch,
                       Neb_CountAttr:$whole, Neb_ZeroOrMoreAttr:$first, Neb_TextAttr:$digest);
  let assemblyFormat = "attr-dict";
}

def Neb_OptimizerOp : Neb_Op<"optimizer", [Neb_InModule]> {
  let summary = "How weights are updated, with the arithmetic of `torch.optim`";
  let description = [{
    It serves the weights of its `scope`, at `rate_factor` times the learning rate. With
    `spares_norms`, biases and the weights of norms do not decay.
  }];
  let arguments = (ins Neb_OptimizerKind:$kind,
                       DefaultValuedAttr<Neb_RealAttr, "0.0">:$weight_decay,
                       DefaultValuedAttr<Neb_RealAttr, "0.0">:$momentum,
                       DefaultValuedAttr<Neb_RealAttr, "0.9">:$beta1,
                       DefaultValuedAttr<Neb_RealAttr, "0.999">:$beta2,
                       DefaultValuedAttr<Neb_RealAttr, "1e-8">:$epsilon,
                       DefaultValuedAttr<Neb_RealAttr, "1.0">:$rate_factor, Neb_TextAttr:$scope,
                       UnitAttr:$spares_norms);
  let assemblyFormat = "$kind attr-dict";
}

def Neb_LoraOp : Neb_Op<"lora", [Neb_InModule]> {
  let summary = "Asks `neb-lora` for adapters on the weights of its `scope`";
  let description = "Its dropout draws from the random streams that start at `first_stream`.";
  let arguments = (ins Neb_CountAttr:$rank, Neb_RealAttr:$alpha,
                       DefaultValuedAttr<Neb_RealAttr, "0.0">:$dropout,
                       DefaultValuedAttr<StrArrayAttr, "{}">:$targets,
                       DefaultValuedAttr<StrArrayAttr, "{}">:$also_train, Neb_TextAttr:$scope,
                       Neb_ZeroOrMoreAttr:$first_stream);
  let assemblyFormat = "attr-dict";
}

def Neb_QuantizeWeightsOp : Neb_Op<"quantize_weights", [Neb_InModule]> {
  let summary = "Asks `neb-choose-storage` to hold the frozen weights of its `scope` in `bits` bits";
  let arguments = (ins ConfinedAttr<I32Attr, [IntMinValue<4>, IntMaxValue<8>]>:$bits,
                       Neb_TextAttr:$scope);
  let assemblyFormat = "attr-dict";
}

def Neb_LowRankSplitOp : Neb_Op<"low_rank_split", [Neb_InModule]> {
  let summary = "Asks `neb-low-rank-split` to narrow a block, counted from 1";
  let arguments = (ins Neb_CountAttr:$block, Neb_CountAttr:$rank);
  let assemblyFormat = "attr-dict";
}

def Neb_ExchangeOp : Neb_Op<"exchange", [Neb_InModule]> {
  let summary = "Asks `neb-exchange-updates` to keep data-parallel sites in step";
  let description = "That pass fills in `fragments` and `delay` if they are left open.";
  let arguments = (ins DefaultValuedAttr<Neb_CountAttr, "1">:$sync_every,
                       DefaultValuedAttr<Neb_RealAttr, "1.0">:$outer_learning_rate,
                       DefaultValuedAttr<Neb_RealAttr, "0.0">:$outer_momentum,
                       OptionalAttr<Neb_CountAttr>:$fragments, OptionalAttr<Neb_NaturalAttr>:$delay,
                       UnitAttr:$sites_may_leave);
  let assemblyFormat = "attr-dict";
}

def Neb_ScheduleOp : Neb_Op<"schedule", [Neb_InModule]> {
  let summary = "How many micro-batches make a full batch, and the order of their stages";
  let description = [{
    `in_flight` and `recompute` pin those of every device. Once parts are linked, each data set
    that draws rows has one, with its number in `data`.
  }];
  let arguments = (ins Neb_CountAttr:$micro_batches,
                       DefaultValuedAttr<Neb_ScheduleKind, "ScheduleKind::Auto">:$kind,
                       OptionalAttr<Neb_CountAttr>:$in_flight, OptionalAttr<BoolAttr>:$recompute,
                       Neb_ZeroOrMoreAttr:$data);
  let assemblyFormat = "($kind^)? attr-dict";
  let extraClassDeclaration = [{
    /// Whether the compiler may keep fewer micro-batches in flight, to save memory.
    bool choosesWindows() { return getKind() == ScheduleKind::Auto && !getInFlight(); }
  }];
}

def Neb_BatchingOp : Neb_Op<"batching", [Neb_InModule]> {
  let summary = "A way to cut the batch, on offer to `neb-choose-micro-batches`";
  let description = "Each of its buckets has a size in `tokens`, and its part of all micro-batches in `shares`.";
  let arguments = (ins Neb_CountAttr:$micro_batches, DenseF64ArrayAttr:$tokens,
                       DenseF64ArrayAttr:$shares);
  let assemblyFormat = "attr-dict";
  let hasVerifier = 1;
}

def Neb_AlternativeOp : Neb_Op<"alternative", [Neb_InModule]> {
  let summary = "A plan that the planner turned down";
  let description = [{
    It differs from the chosen one in `topic`. `slowdown` is its step time over that plan's, and
    `missing_bytes` the most memory that a device would lack. One that is faster says in `drawback`
    why it was not chosen.
  }];
  let arguments = (ins StrAttr:$topic, StrAttr:$choice, Neb_RealAttr:$slowdown,
                       Neb_ZeroOrMoreAttr:$missing_bytes, Neb_TextAttr:$drawback);
  let assemblyFormat = "$topic $choice attr-dict";
}

#endif // NEB_JOB_OPS_TD
