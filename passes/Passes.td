// The passes that turn forward graphs into a training program for several clouds.

include "mlir/Pass/PassBase.td"

class Neb_Pass<string name> : Pass<name, "::mlir::ModuleOp">;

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

def SplitDevicesPass : Neb_Pass<"neb-split-devices"> {
  let summary = "Makes a cloud of each device, so that the planner cuts among them too";
  let description = "A link without codecs, from the cloud to itself, joins its devices.";
}

def ChooseMicroBatchesPass : Neb_Pass<"neb-choose-micro-batches"> {
  let summary = "Picks the number of micro-batches whose best plan is fastest";
  let description = [{
    It chooses among the schedule's `neb.batchings`, and scales one graph's costs to each. Shapes are
    static, so the model must then be imported again for the rows that the choice implies.
  }];
}

def PlanPass : Neb_Pass<"neb-plan"> {
  let summary = "Fills in the route, its cuts, `auto` codecs, and what each cloud keeps in memory";
  let description = [{
    The route starts with the data's owner and visits every cloud. It comes home again if the labels
    or a tied weight need that. Of the plans that fit each cloud's memory and give each a share of
    the work, it takes the one with the least predicted step time, and then the mildest codecs that
    cost almost none of that. The plans that it turned down go into the schedule's
    `neb.alternatives`.
  }];
}

def PlacePass : Neb_Pass<"neb-place"> {
  let summary = "Gives each op a segment of the route, and each weight a cloud";
  let description = [{
    An op goes to the first segment that has its operands, holds its weights and may see its data.
    What does not depend on the data, such as an attention mask's arithmetic, is repeated in each
    segment that uses it. A view, such as a slice, goes to its readers if they get the whole tensor.
  }];
}

def InsertTransfersPass : Neb_Pass<"neb-insert-transfers"> {
  let summary = "Sends each tensor to the other clouds that use it";
  let description = "A tensor takes the direct link if there is one, and else follows the route.";
}

def ChunkLogitsPass : Neb_Pass<"neb-chunk-logits"> {
  let summary = "Computes a wide head and its cross-entropy a few positions at a time";
  let description = [{
    In training, `neb-differentiate` then moves each chunk next to its gradient, so logits are
    neither kept nor computed twice. On a CPU, the positions with a label come first and the others
    are zeros, which its matrix products skip.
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

def RecomputePass : Neb_Pass<"neb-recompute"> {
  let summary = "Computes activations again in the backward pass, in the clouds that `recompute`";
  let description = [{
    A segment keeps only what is alive at a few narrow points, spaced so that those and one stretch
    between them take least memory. The gradients stay the same.
  }];
}

def AddUpdatePass : Neb_Pass<"neb-add-update"> {
  let summary = "Adds the graph that clips gradients and updates weights once a step";
  let description = [{
    Each cloud sends its gradients' squared norm to all the others and none waits for a reply, so
    clipping costs no round trip.
  }];
}

def LowerPrecisionPass : Neb_Pass<"neb-lower-precision"> {
  let summary = "Rounds the factors of matrix products to bf16, if `neb.precision` asks for it";
  let description = [{
    A tensor is rounded where it is made, so the backward pass keeps it at half its size, as it does
    the inputs of activation functions. Weights are rounded once a step, by the update. Sums, norms,
    the loss, transfers, gradients of weights and trained weights themselves stay `f32`.
  }];
}

def CompressPass : Neb_Pass<"neb-compress"> {
  let summary = "Puts each link's codecs round the transfers of training graphs";
  let description = [{
    Exact transfers and logits cross as they are, and narrow tensors at 8 bits or more. Padding
    that the loss does not depend on becomes zeros, which take next to no room on the wire. Each
    phase that a link lists gets its own copy of the training graphs. The update graph gains the
    outputs `codec_error.*`.
  }];
}

def OutlineStagesPass : Neb_Pass<"neb-outline-stages"> {
  let summary = "Moves the ops of each segment and phase into a stage";
  let description = [{
    Views, and arithmetic that involves no weight, are repeated in each stage that uses them. A
    segment that passes no gradient on has nothing to hurry, so its backward pass is one stage.
  }];
}

def SchedulePass : Neb_Pass<"neb-schedule"> {
  let summary = "Orders each cloud's ready stages as the kind of schedule asks";
}

def VerifyPlacementPass : Neb_Pass<"neb-verify-placement"> {
  let summary = "Checks that only transfers change cloud, and that data stays where it may";
}
