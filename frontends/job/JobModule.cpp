#include "frontends/job/JobModule.h"

#include "frontends/job/DataChecks.h"
#include "ir/DataInputs.h"
#include "ir/Ensemble.h"
#include "support/Names.h"
#include "support/Patterns.h"

#include <fmt/format.h>

using namespace mlir;

namespace neb::job {
namespace {

class ModuleBuilder {
public:
  ModuleBuilder(ModuleOp module, const Job &job, const ModelSource &model, const Manifest *data)
      : module(module), ops(OpBuilder::atBlockEnd(module.getBody())), job(job), model(model),
        data(data) {}

  Status build(const Batching &batching) {
    addClouds();
    addLinks();
    addRoute();
    addLoss();
    for (const Model &spec : job.models)
      addOptimizer(spec);
    addPrecision();
    addLora();
    addLowRankSplit();
    addSchedule(batching);
    model.declareVariables(module);
    NEB_TRY(freeze());
    NEB_ASSIGN(std::vector<std::string> outputs, chooseOutputs());
    // The largest goes first, so that an error speaks of the lengths that the user knows.
    GraphOp next;
    for (const Bucket &bucket : llvm::reverse(batching.buckets)) {
      NEB_ASSIGN(GraphOp graph, addGraph(bucket, outputs));
      if (next)
        graph->moveBefore(next);
      next = graph;
    }
    return {};
  }

private:
  Location at(std::string_view key) { return locationOf(ops.getContext(), job.where(key)); }

  static Location locationOf(MLIRContext *context, StringRef place) {
    auto [file, lineText] = place.rsplit(':');
    unsigned line = 0;
    if (place.starts_with("--set ") || lineText.getAsInteger(10, line))
      return FileLineColLoc::get(context, place, 0, 0);
    return FileLineColLoc::get(context, file, line, 0);
  }

  FlatSymbolRefAttr symbolOf(CloudId cloud) {
    return FlatSymbolRefAttr::get(ops.getContext(), job.clouds[cloud].name);
  }

  ArrayAttr textsAttr(const std::vector<std::string> &texts) {
    return ops.getStrArrayAttr(SmallVector<StringRef>(texts.begin(), texts.end()));
  }

  /// A stream counts as the data of the cloud that takes it.
  DataAccess accessOf(CloudId cloud) const {
    if (job.dataSets.empty() || cloud == job.data().owner)
      return DataAccess::Owner;
    return llvm::is_contained(job.data().sharedWith, cloud) ? DataAccess::Shared : DataAccess::None;
  }

  void addClouds() {
    for (auto [id, cloud] : llvm::enumerate(job.clouds)) {
      auto op = CloudOp::create(ops, at(fmt::format("cloud.{}", id)), cloud.name, accessOf(id));
      op.setDevice(cloud.device);
      op.setThreads(cloud.threads.value_or(0));
      op.setMemory(cloud.memoryBytes);
      op.setSpeedAttr(ops.getF64FloatAttr(cloud.speed.value_or(1)));
      op.setDevices(cloud.devices);
      op.setReplicas(cloud.replicas);
      if (!cloud.target.empty())
        op.setTarget(cloud.target);
      if (!cloud.arch.empty())
        op.setArch(cloud.arch);
    }
  }

  ArrayAttr phasesAttr(const Link &link) {
    SmallVector<Attribute> phases;
    for (const CodecPhase &phase : link.phases)
      phases.push_back(ops.getDictionaryAttr({
          {"from_step", ops.getI64IntegerAttr(phase.fromStep)},
          {"forward", ops.getStringAttr(phase.forward.str())},
          {"backward", ops.getStringAttr(phase.backward.str())},
      }));
    return phases.empty() ? ArrayAttr() : ops.getArrayAttr(phases);
  }

  void addLinks() {
    for (auto [index, link] : llvm::enumerate(job.links))
      LinkOp::create(
          ops, at(fmt::format("link.{}", index)), symbolOf(link.first), symbolOf(link.second),
          link.bandwidth ? ops.getF64FloatAttr(link.bandwidth->bitsPerSecond) : FloatAttr(),
          link.roundTrip ? ops.getF64FloatAttr(link.roundTrip->count()) : FloatAttr(),
          ops.getStringAttr(link.forward.str()), ops.getStringAttr(link.backward.str()),
          phasesAttr(link));
  }

  void addSchedule(const Batching &batching) {
    const Planning &plan = job.plan;
    ScheduleOp::create(ops, at("plan"), batching.microBatches,
                       static_cast<ScheduleKind>(plan.schedule),
                       plan.inFlight ? ops.getI64IntegerAttr(*plan.inFlight) : IntegerAttr(),
                       plan.recompute ? ops.getBoolAttr(*plan.recompute) : BoolAttr());
  }

  void addRoute() {
    const auto &[route, cuts] = job.partition;
    if (route.empty() && cuts.empty())
      return;
    SmallVector<Attribute> clouds;
    for (CloudId cloud : route)
      clouds.push_back(symbolOf(cloud));
    RouteOp::create(ops, at(cuts.empty() ? "partition.clouds" : "partition.cuts"),
                    route.empty() ? ArrayAttr() : ops.getArrayAttr(clouds),
                    cuts.empty() ? ArrayAttr() : textsAttr(cuts));
  }

  void addLoss() {
    const Model &spec = job.model();
    bool isOutput = spec.loss == Loss::GraphOutput;
    LossKind kind = spec.loss == Loss::CrossEntropy ? LossKind::CrossEntropy : LossKind::Mse;
    auto loss = LossOp::create(ops, at(lossKey()), isOutput ? LossKind::Output : kind,
                               isOutput ? ops.getStringAttr(spec.lossOutput) : StringAttr(),
                               spec.shiftsLabels, spec.keepsLogits, job.train.dropout);
    if (!spec.targetsOutput.empty())
      loss->setDiscardableAttr(kTargetsAttr, ops.getStringAttr(spec.targetsOutput));
    if (!isOutput && labelsName() != kLabels)
      loss->setDiscardableAttr(kLabelsAttr, ops.getStringAttr(labelsName()));
  }

  void addOptimizer(const Model &spec) {
    const Optimizer &rule = spec.optimizer;
    auto op = OptimizerOp::create(
        ops, at("train.optimizer"),
        rule.kind == Optimizer::Kind::Sgd ? OptimizerKind::Sgd : OptimizerKind::AdamW,
        rule.weightDecay, rule.momentum, rule.beta1, rule.beta2, rule.epsilon);
    if (spec.member)
      op->setDiscardableAttr(kScopeAttr, ops.getStringAttr(spec.prefix()));
    if (rule.rateFactor != 1)
      op->setDiscardableAttr(kRateFactorAttr, ops.getF64FloatAttr(rule.rateFactor));
  }

  void addPrecision() {
    const Training &train = job.train;
    if (train.precision != Precision::Fp32)
      module->setAttr(kPrecisionAttr,
                      ops.getStringAttr(train.precision == Precision::Bf16 ? "bf16" : "tf32"));
  }

  void addLora() {
    const std::optional<Lora> &lora = job.model().lora;
    if (!lora)
      return;
    module->setAttr("neb.lora", ops.getDictionaryAttr({
                                    {"rank", ops.getI64IntegerAttr(lora->rank)},
                                    {"alpha", ops.getF64FloatAttr(lora->alpha)},
                                    {"dropout", ops.getF64FloatAttr(lora->dropout)},
                                    {"targets", textsAttr(lora->targets)},
                                    {"also_train", textsAttr(lora->alsoTrain)},
                                    {"location", LocationAttr(at("model.lora"))},
                                }));
  }

  void addLowRankSplit() {
    if (const std::optional<LowRankSplit> &split = job.model().lowRankSplit)
      module->setAttr("neb.low_rank_split",
                      ops.getDictionaryAttr({
                          {"block", ops.getI64IntegerAttr(split->block)},
                          {"rank", ops.getI64IntegerAttr(split->rank)},
                          {"location", LocationAttr(at("model.low_rank_split"))},
                      }));
  }

  std::string lossKey() const {
    std::string task = job.model().keyOf("task");
    return job.states(task) ? task : job.model().keyOf("loss");
  }

  /// The labels are in the last data set.
  std::string labelsName() const {
    return job.dataSets.size() > 1 ? fmt::format("{}/{}", job.dataSets.back().name, kLabels)
                                   : std::string(kLabels);
  }

  Status freeze() {
    for (const Model &spec : job.models)
      NEB_TRY(freeze(spec));
    auto trains = [](VariableOp weight) { return weight.getKind() == VariableKind::Weight; };
    if (!job.model().lora && llvm::none_of(module.getOps<VariableOp>(), trains))
      return badInput("{}: model.freeze selects every weight, so nothing would train{}",
                      job.where(job.model().keyOf("freeze")),
                      job.isEnsemble() ? "; to stream from a model that stays as it is, write "
                                         "train = { learning_rate_factor = 0 }"
                                       : "");
    return {};
  }

  Status freeze(const Model &spec) {
    SmallVector<VariableOp> weights;
    std::vector<std::string> names;
    for (VariableOp variable : module.getOps<VariableOp>()) {
      if (StringRef name = variable.getName();
          variable.isParameter() && name.consume_front(spec.prefix())) {
        weights.push_back(variable);
        names.push_back(name.str());
      }
    }
    if (weights.empty() && spec.loss == Loss::None)
      return badInput("{}: no weight of the model reaches an output of floats, and the cut before "
                      "each model needs one; export it as a part of its neighbour",
                      job.where(spec.keyOf("source")));
    if (weights.empty())
      return badInput("{}: the model has no weights to train; export it with its parameters",
                      job.where(spec.keyOf("source")));
    for (const std::string &pattern : spec.freeze) {
      auto fits = [&](const std::string &name) { return matchesPattern(pattern, name); };
      if (llvm::none_of(names, fits))
        return badInput("{}: the pattern \"{}\" of model.freeze selects no weight{}",
                        job.where(spec.keyOf("freeze")), pattern, suggestPattern(pattern, names));
      for (auto [weight, name] : llvm::zip(weights, names))
        if (fits(name))
          weight.setKind(VariableKind::Frozen);
    }
    return {};
  }

  /// The loss's own output comes first.
  Result<std::vector<std::string>> chooseOutputs() const {
    const Model &spec = job.model();
    if (model.outputs.empty())
      return badInput("{}: the model has no outputs", job.where(spec.keyOf("source")));
    if (spec.loss != Loss::GraphOutput)
      return std::vector{model.outputs.front()};
    std::vector outputs{spec.lossOutput};
    if (!spec.targetsOutput.empty())
      outputs.push_back(spec.targetsOutput);
    for (const std::string &name : outputs)
      if (!llvm::is_contained(model.outputs, name))
        return badInput("{}: the model has no output \"{}\"; it has {}",
                        job.where(name == spec.lossOutput ? lossKey() : spec.keyOf("targets")),
                        name, fmt::join(model.outputs, ", "));
    return outputs;
  }

  /// Among several data sets, a cloud's access no longer says which inputs it may hold.
  void markHolders(InputOp input) {
    const Data *set = &job.data();
    for (const Data &paired : llvm::drop_begin(job.dataSets))
      if (input.getName().starts_with(paired.name + "/"))
        set = &paired;
    input->setDiscardableAttr(kHoldersAttr, textsAttr(set->holders));
  }

  Result<GraphOp> addGraph(const Bucket &bucket, ArrayRef<std::string> outputs) {
    std::map<std::string, int64_t> sizes = bucket.axes;
    for (const ModelInput &input : model.inputs)
      if (!input.shape[0].size)
        sizes[input.shape[0].symbol] = bucket.rows;
    std::string name = fmt::format("bucket_{}", bucket.rows);
    NamedAttrList lengths;
    for (const auto &[symbol, size] : bucket.axes) {
      name += fmt::format("x{}", size);
      lengths.set(symbol, ops.getI64IntegerAttr(size));
    }

    NEB_ASSIGN(GraphOp graph, model.importGraph(module, name, sizes, outputs));
    graph.setRows(bucket.rows);
    graph.setShareAttr(ops.getF64FloatAttr(bucket.share));
    graph.setLengthsAttr(lengths.getDictionary(ops.getContext()));
    for (InputOp input : graph.getOps<InputOp>())
      if (input.getRole() == InputRole::Data && input.getName().ends_with("attention_mask"))
        input.setRole(InputRole::Mask);
    if (data && job.model().loss != Loss::GraphOutput)
      NEB_TRY(addLabels(graph, bucket, graph.findOutput(outputs.front())));
    if (!data)
      return graph;
    NEB_TRY(addMaskable(graph));
    for (InputOp input : graph.getOps<InputOp>()) {
      if (input.getRole() == InputRole::Batch)
        continue;
      noteStored(input, GraphMode::Train, data->train);
      if (data->eval)
        noteStored(input, GraphMode::Eval, *data->eval);
      if (job.isEnsemble())
        markHolders(input);
    }
    return graph;
  }

  static void noteStored(InputOp input, GraphMode mode, const Split &split) {
    auto found = split.tensors.find(std::string_view(input.getName()));
    if (found == split.tensors.end() || std::ssize(found->second.spec.shape) != rankOf(input))
      return;
    const TensorSummary &tensor = found->second;
    StoredInput stored{split.origin, Shape(llvm::ArrayRef(tensor.spec.shape))};
    if (tensor.min && tensor.max)
      stored.extremes = {*tensor.min, *tensor.max};
    stored.noteOn(input, mode);
  }

  /// Data for a masked language model says how training is to mask it anew.
  Status addMaskable(GraphOp graph) {
    std::string labelsInput = labelsName();
    std::string prefix = labelsInput.substr(0, labelsInput.size() - kLabels.size());
    auto found = data->train.tensors.find(prefix + std::string(kMaskable));
    if (found == data->train.tensors.end() || !found->second.masking)
      return {};
    InputOp ids = graph.findInput(prefix + std::string(kTokenIds));
    InputOp labels = graph.findInput(labelsInput);
    if (!ids || !labels || isFloat(labels) || shapeOf(ids) != shapeOf(labels))
      return badInput("{} is for a masked language model, which takes \"{}\" and has a label for "
                      "each; prepare the data for this model's task",
                      data->train.origin, kTokenIds);
    auto atStart = OpBuilder::atBlockBegin(graph.getBody());
    auto maskable =
        InputOp::create(atStart, at(lossKey()), typeOf(ids).clone(ops.getI1Type()), InputRole::Data,
                        found->first, FlatSymbolRefAttr(), IntegerAttr());
    const Masking &masking = *found->second.masking;
    MaskRule{ids.getName(), labels.getName(), masking.probability, masking.maskId,
             masking.vocabulary}
        .noteOn(maskable);
    return {};
  }

  Status addLabels(GraphOp graph, const Bucket &bucket, OutputOp output) {
    bool isClasses = job.model().loss == Loss::CrossEntropy;
    ArrayRef<int64_t> shape = shapeOf(output.getValue());
    if (shape.size() < (isClasses ? 2 : 1) || shape[0] != bucket.rows)
      return badInput("{}: the loss needs a first output of shape [rows, ...{}], but for {} rows "
                      "\"{}\" is {}; if that is the loss itself, write loss = \"output:{}\"",
                      job.where(lossKey()), isClasses ? ", classes" : "", bucket.rows,
                      output.getName().str(), formatShape(shape), output.getName().str());
    NEB_ASSIGN(std::vector<int64_t> labels,
               fitLabels(model.inputs, *data, labelsName(), job.model().loss, bucket,
                         shape.drop_back(isClasses ? 1 : 0)));
    if (graph.findInput(labelsName()))
      return {};
    Type element = isClasses ? Type(ops.getI32Type()) : Type(ops.getF32Type());
    auto atStart = OpBuilder::atBlockBegin(graph.getBody());
    InputOp::create(atStart, at(lossKey()), RankedTensorType::get(labels, element), InputRole::Data,
                    labelsName(), FlatSymbolRefAttr(), IntegerAttr());
    return {};
  }

  ModuleOp module;
  OpBuilder ops;
  const Job &job;
  const ModelSource &model;
  const Manifest *data;
};

} // namespace

Result<OwningOpRef<ModuleOp>> buildModule(MLIRContext &context, const Job &job,
                                          const ModelSource &model, const Manifest *data,
                                          const Batching &batching) {
  context.loadDialect<NebDialect>();
  OwningOpRef<ModuleOp> module =
      ModuleOp::create(FileLineColLoc::get(&context, job.where(""), 0, 0));
  NEB_TRY(ModuleBuilder(*module, job, model, data).build(batching));
  return module;
}

Status checkLimits(ModuleOp module, const Manifest &data) {
  // Labels may index a symbolic axis, as an answer's position does. Then the limit grows with the
  // bucket, and only the largest holds for all rows.
  llvm::MapVector<StringRef, int64_t> limits;
  for (GraphOp graph : module.getOps<GraphOp>())
    for (InputOp input : graph.getOps<InputOp>())
      if (std::optional<int64_t> limit = input.getLimit())
        limits[input.getName()] = std::max(limits[input.getName()], *limit);
  for (auto [name, limit] : limits)
    NEB_TRY(checkLimit(data, name, limit));
  return {};
}

} // namespace neb::job
