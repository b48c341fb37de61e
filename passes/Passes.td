// The passes that turn forward graphs into a training program for several clouds.

include "mlir/Pass/PassBase.td"

class Neb_Pass<string name> : Pass<name, "::mlir::ModuleOp">;

def CheckIndicesPass : Neb_Pass<"neb-check-indices"> {
  let summary = "Proves that each index stays inside its table, or has the run check it";
  let description = [{
    The importer notes `neb.bounds` on the indices of each lookup, scatter and loss. This pass finds
    their range from the constants and from the extremes of the data, `in_train` and `in_eval`. A range inside
    the bounds costs nothing, and an index that is sure to occur outside them is an error.

    For any other, the graph gains an output `bad_index/...`: an index that is out of bounds, or
    zero. The runtime stops at one before it updates a weight. Padding that the runtime adds is left
    out, and filler rows are copies of real ones.
  }];
}

def DrawMasksPass : Neb_Pass<"neb-draw-masks"> {
  let summary = "Gives a masked language model new masks in every step";
  let description = [{
    Acts on the input that has a `mask_rule`. Training graphs undo the masks that the data holds,
    and draw others from the row keys, as dropout does. Each maskable token is chosen with the
    rule's probability; of those, 80% become the mask token, 10% a random one, and 10% stay.
    Evaluation keeps the data's masks.
  }];
}

def LoraPass : Neb_Pass<"neb-lora"> {
  let summary = "Freezes the model and trains low-rank adapters beside its linear layers";
  let description = [{
    Carries out each `neb.lora` op. Each targeted product
    `x W^T` becomes `x W^T + (dropout(x) A^T * alpha / rank) B^T`. As in PEFT, `A` starts uniform
    within `1 / sqrt(inputs)` and `B` at zero, so the model starts unchanged.

    The new weights are `W.lora_A` and `W.lora_B`. Where `W` is stored as `[inputs, outputs]` they
    are stored transposed too, as `W.lora_A_T` and `W.lora_B_T`.
  }];
}

def LowRankSplitPass : Neb_Pass<"neb-low-rank-split"> {
  let summary = "Narrows the model at one block, so that little crosses a cut there";
  let description = [{
    Carries out the `neb.low_rank_split` op.
    In that feed-forward block, counted from 1, the first layer's weight `W`
    becomes the product of `W.svd_left`, `W.svd_middle` and `W.svd_right`, which start as its best
    factors of that rank. The residual round the block goes, so that all passes through `rank`
    values a token. The middle factor is marked `cut_here`.

    A pre-norm model is refused: there that residual carries all that the earlier blocks computed.
  }];
}

def AttachLossPass : Neb_Pass<"neb-attach-loss"> {
  let summary = "Turns each forward graph into a training and an evaluation graph";
  let description = [{
    Both put out `loss_sum` and `targets`, in which filler rows count for nothing. Their quotient is
    taken once a step, so the loss is the mean over the batch however the batch is cut. Evaluation
    has no dropout, and also puts out `predictions` and, for cross-entropy, `correct`.
  }];
}

def HoistSlicesPass : Neb_Pass<"neb-hoist-slices"> {
  let summary = "Computes only the part of a tensor that is used";
  let description = [{
    A slice moves above an op whose whole result nothing else needs. Under a classifier that reads
    the first position, the last block then runs on that position alone, but for its keys and values.
  }];
}

def BoundInputsPass : Neb_Pass<"neb-bound-inputs"> {
  let summary = "Sets the `limit` of inputs that index a table or name a class";
}

def ChooseStoragePass : Neb_Pass<"neb-choose-storage"> {
  let summary = "Sets each weight's `storage`";
  let description = [{
    A frozen matrix that only products and lookups read is held in its file's type, or in the bits
    that `neb.quantize_weights` asks for. A table and the model's head never get fewer than 8.
    Under bf16, a trained weight of a product gets a rounded copy, and a frozen one that is not
    quantized is itself held rounded.
  }];
}

def ChooseMicroBatchesPass : Neb_Pass<"neb-choose-micro-batches"> {
  let summary = "Picks the number of micro-batches whose best plan is fastest";
  let description = [{
    It chooses among the `neb.batching` ops, and scales one graph's costs to each. Shapes are
    static, so the model must then be imported again for the rows that the choice implies.
  }];
}

def PlanPass : Neb_Pass<"neb-plan"> {
  let summary = "Fills in the route, its cuts, `auto` codecs, and what each device keeps in memory";
  let description = [{
    The route starts with the data's owner and visits every device. It comes home again if the labels
    or a tied weight need that. Of the plans that fit each device's memory and give each some weights,
    it takes the one with the least predicted step time, and then the mildest codecs that cost
    almost none of that. The plans that it turned down become `neb.alternative` ops.
  }];
}

def PlacePass : Neb_Pass<"neb-place"> {
  let summary = "Gives each op a segment of the route, and each weight a device";
  let description = [{
    An op goes to the first segment that has its operands, holds its weights and may see its data.
    What does not depend on the data, such as an attention mask's arithmetic, is repeated in each
    segment that uses it. A view, such as a slice, goes to its readers if they get the whole tensor.
  }];
}

def InsertTransfersPass : Neb_Pass<"neb-insert-transfers"> {
  let summary = "Sends each tensor to the other devices that use it";
  let description = "A tensor takes the direct link if there is one, and else follows the route.";
}

def ChunkLogitsPass : Neb_Pass<"neb-chunk-logits"> {
  let summary = "Computes a wide head and its cross-entropy a few positions at a time";
  let description = [{
    In training, `neb-differentiate` then moves each chunk next to its gradient, so logits are
    neither kept nor computed twice. Where the backend's products skip rows of zeros, the
    positions with a label come first and the others are zeros. A bias, a scale or a soft cap may
    lie between the head and the loss.
  }];
}

def DifferentiatePass : Neb_Pass<"neb-differentiate"> {
  let summary = "Adds the backward pass to each training graph";
  let description = [{
    The gradient of `loss_sum` is added to an accumulator for each weight and segment. A gradient op
    stands in its forward op's segment, and a transfer's gradient is the reverse transfer. The ops
    that only a matrix's gradient needs form the phase `weight_gradient`, which can wait.
  }];
}

def SaveSoftmaxPass : Neb_Pass<"neb-save-softmax"> {
  let summary = "Lets attention hand its log-sum-exp to its gradient";
  let description = [{
    The gradient then finds each probability by itself, with no pass over the other keys. It is left
    as it is on a device that holds all scores at once. On one that rounds its results, it also gets
    attention's `output`, and sums over the heads that share keys, as vendors' libraries do.
  }];
}

def RecomputePass : Neb_Pass<"neb-recompute"> {
  let summary = "Computes activations again in the backward pass, in the devices that `recompute`";
  let description = [{
    A segment keeps only what is alive at a few narrow points, spaced so that those and one stretch
    between them take least memory. The gradients stay the same.
  }];
}

def AddUpdatePass : Neb_Pass<"neb-add-update"> {
  let summary = "Adds the graph that clips gradients and updates weights once a step";
  let description = [{
    Each device sends its gradients' squared norm to all the others and none waits for a reply, so
    clipping costs no round trip.
  }];
}

def LowerPrecisionPass : Neb_Pass<"neb-lower-precision"> {
  let summary = "Rounds the factors of matrix products to bf16, on the devices whose `precision` is that";
  let description = [{
    A tensor is rounded where it is made, so the backward pass keeps it at half its size, as it does
    the inputs of activation functions. Weights are rounded once a step, by the update. Sums, norms,
    the loss, transfers, gradients of weights and trained weights themselves stay `f32`.

    On a device that rounds its results, what attention and the products with a weight give is kept
    only rounded, as is the gradient along the residual path. Adapters that share an input are joined.

    On every device, it then gives each weight the type that its `storage` calls for. Where the
    `precision` is `int8`, it marks the products with quantized weights as `neb.in_integers`.
  }];
}

def CompressPass : Neb_Pass<"neb-compress"> {
  let summary = "Puts each link's codecs round the transfers of training and evaluation graphs";
  let description = [{
    Exact transfers and logits cross as they are, and narrow tensors and evaluations at 8 bits or
    more. Padding that the loss does not depend on becomes zeros, which take next to no room on the
    wire. Both ends of an integer codec keep statistics of each channel as state. Each phase that a
    link lists gets its own copy of the training graphs, and a link that adapts takes its bits from an input.
    The update graph gains the outputs `codec_error.*`.
  }];
}

def AddSurveysPass : Neb_Pass<"neb-add-surveys"> {
  let summary = "Gives `whole_batch` and `at_start` their values, by a forward pass of their own";
  let description = [{
    A survey is a copy of a graph, cut short at those ops. It notes their operands in a table, and
    the graph itself looks them up there. A step's survey has that step's dropout and codecs, so it
    finds just what training will. A batch that is one micro-batch needs none.
  }];
}

def OutlineStagesPass : Neb_Pass<"neb-outline-stages"> {
  let summary = "Moves the ops of each segment and phase into a stage";
  let description = [{
    Views, and arithmetic that involves no weight, are repeated in each stage that uses them. A
    segment that passes no gradient on has nothing to hurry, so its backward pass is one stage.

    On a CPU, first layers that read no trained weight and draw nothing become a `frozen` stage of
    their own, if they are worth more than the room that their output takes.
  }];
}

def SchedulePass : Neb_Pass<"neb-schedule"> {
  let summary = "Orders each device's ready stages as the kind of schedule asks";
}

def LowerPartsPass : Neb_Pass<"neb-lower-parts"> {
  let summary = "Runs the passes from `neb-bound-inputs` to `neb-schedule` on each part of a job";
  let description = [{
    A part has one loss and one route. A job has one for each data-parallel cloud, or for each model
    with a loss. Several parts are nested modules, and a single one is the module itself.
  }];
}

def LinkPartsPass : Neb_Pass<"neb-link-parts"> {
  let summary = "Joins the lowered parts into one program";
  let description = [{
    With a `neb.exchange` op, each part is one cloud's copy of the whole model. Otherwise all parts
    stream to the last, and each of their graphs goes on with a copy of its stages.
  }];
}

def ExchangeUpdatesPass : Neb_Pass<"neb-exchange-updates"> {
  let summary = "Keeps sites that each train the whole model in step";
  let description = [{
    Carries out the `neb.exchange` op.
    Each site has its own copy of every variable, with the same `stored_name`, and its own update
    graph. The `backward` codec of the links between sites compresses what crosses, and each of their
    phases has graphs of its own.

    To sync every step, a graph before the updates replaces each accumulator by its sum over the
    sites. To sync less often, the weights are dealt into fragments. Each has a graph with a `period`,
    which averages how far the sites' weights have moved from their *anchor*, the shared copy. The
    anchor takes a step of SGD with Nesterov momentum along that, as in DiLoCo. With a delay, one
    graph notes the moves in state, and another sends them while training goes on.
  }];
}

def DigestPass : Neb_Pass<"neb-digest"> {
  let summary = "Notes a digest of the variables and graphs, which goes into the plan's hash";
}

def SplitBackwardPass : Neb_Pass<"neb-split-backward"> {
  let summary = "Cuts the weight gradients of a cloud with replicas into several stages";
  let description = [{
    The runtime sums an accumulator over the replicas once the stage that adds to it has run. In
    parts, the first gradients travel while the rest are computed. A part takes about an eighth of
    the bytes, and the same accumulators in every bucket.
  }];
}

def SliceUpdatePass : Neb_Pass<"neb-slice-update"> {
  let summary = "Has each replica update one slice of every weight";
  let description = [{
    An optimizer treats all elements alike, so its stage is rewritten for flat slices, and marked
    `sliced`. Each slice is a new variable whose `slice_of` names the whole. The runtime
    binds it to the replica's own part, and keeps no more of the optimizer's state than that. The
    accumulators are cleared whole, in a stage that follows.
  }];
}

def FitToDevicesPass : Neb_Pass<"neb-fit-to-devices"> {
  let summary = "Predicts each stage's time, and keeps no more micro-batches in flight than fit";
}

def VerifyPlacementPass : Neb_Pass<"neb-verify-placement"> {
  let summary = "Checks that only transfers change device, and that data reaches only the clouds that may have it";
}
