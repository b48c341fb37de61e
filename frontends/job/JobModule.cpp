#include "frontends/job/JobModule.h"

#include "frontends/job/DataChecks.h"
#include "frontends/job/JobBuilder.h"
#include "ir/Locations.h"
#include "ir/Surveys.h"
#include "support/Names.h"
#include "support/Patterns.h"
#include "support/Scores.h"
#include "support/Sha256.h"

#include <fmt/format.h>

using namespace mlir;

namespace neb::job {
namespace {

/// Above the streams that one model's adapters take.
constexpr int64_t kLoraStreamsPerModel = int64_t{1} << 21;

class ModuleBuilder : JobBuilder {
public:
  ModuleBuilder(ModuleOp module, const Job &job, const ModelSource &model, const Manifest *data)
      : JobBuilder(module, job), module(module), model(model), data(data) {}

  Status build(const Batching &batching) {
    for (CloudId id = 0; id < job.clouds.size(); ++id)
      addCloud(id, accessOf(id), job.clouds[id].devices);
    for (auto [index, link] : llvm::enumerate(job.links))
      addLink(index, link);
    addRoute();
    addLoss();
    for (const Model &spec : job.models) {
      addOptimizer(spec);
      addRewrites(spec);
    }
    addSchedule(batching);
    RowsOp rows = addRows();
    model.declareVariables(module);
    NEB_TRY(freeze());
    NEB_ASSIGN(std::vector<std::string> outputs, chooseOutputs());

    // The largest goes first, so that an error speaks of the lengths that the user knows.
    GraphOp next;
    for (const Bucket &bucket : llvm::reverse(batching.buckets)) {
      NEB_ASSIGN(GraphOp graph,
                 addGraph(bucket, data ? estimateFill(batching, *data) : 1, outputs));
      if (next)
        graph->moveBefore(next);
      next = graph;
    }
    // Those ops also stand for a penalty.
    if (rows && !looksBeyondRows(next) && !hasPenalty())
      rows.erase();
    return {};
  }

private:
  /// A stream counts as the data of the cloud that takes it.
  DataAccess accessOf(CloudId cloud) const {
    if (job.dataSets.empty() || cloud == job.data().owner)
      return DataAccess::Owner;
    return llvm::is_contained(job.data().sharedWith, cloud) ? DataAccess::Shared : DataAccess::None;
  }

  void addSchedule(const Batching &batching) {
    const Planning &plan = job.plan;
    ScheduleOp::create(ops, at("plan"), batching.microBatches,
                       static_cast<ScheduleKind>(plan.schedule),
                       plan.inFlight ? ops.getI64IntegerAttr(*plan.inFlight) : IntegerAttr(),
                       plan.recompute ? ops.getBoolAttr(*plan.recompute) : BoolAttr());
  }

  RowsOp addRows() {
    if (!data || job.isEnsemble())
      return {};
    std::string digests = data->train.sha256 + (data->eval ? data->eval->sha256 : "");
    int64_t batch = job.train.batchSize;
    return RowsOp::create(ops, at("data"), data->train.rows, data->eval ? data->eval->rows : 0,
                          batch, job.train.wholeBatchSize.value_or(batch), job.train.firstRow,
                          sha256(digests).substr(0, 12));
  }

  bool hasOutput(std::string_view name) const { return llvm::is_contained(model.outputs, name); }

  /// Only a task's graph is known to mean that by the name.
  bool hasPenalty() const { return job.model().onnxFile.empty() && hasOutput(kPenaltyOutput); }

  /// Which of its scores a task has may depend on the data.
  std::vector<std::string> listScores() const {
    std::vector<std::string> scores = job.model().scores;
    std::erase_if(scores, [&](const std::string &name) { return !hasOutput(name); });
    return scores;
  }

  bool weighsLabels() const {
    return data && job.model().loss == Loss::CrossEntropy &&
           data->train.tensors.contains(kLabelWeightsInput) &&
           !llvm::is_contained(
               llvm::map_range(model.inputs, [](const ModelInput &input) { return input.name; }),
               kLabelWeightsInput);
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
    LossOp::create(ops, at(lossKey()), isOutput ? LossKind::Output : kind,
                   isOutput ? ops.getStringAttr(spec.lossOutput) : StringAttr(), spec.shiftsLabels,
                   spec.keepsLogits, job.train.dropout, labelsName(), spec.targetsOutput,
                   spec.scope(),
                   /*train_only=*/data && !data->eval, weighsLabels() ? kLabelWeightsInput : "",
                   hasPenalty() ? kPenaltyOutput : "", textsAttr(listScores()),
                   isClassScore(job.train.settings.keepBest));
  }

  void addOptimizer(const Model &spec) {
    const Optimizer &rule = spec.optimizer;
    OptimizerOp::create(ops, at("train.optimizer"), static_cast<OptimizerKind>(rule.kind),
                        rule.weightDecay, rule.momentum, rule.beta1, rule.beta2, rule.epsilon,
                        rule.rateFactor, spec.scope(), !rule.decaysBiasesAndNorms);
  }

  void addRewrites(const Model &spec) {
    if (const std::optional<Lora> &lora = spec.lora)
      LoraOp::create(ops, at(spec.keyOf("lora")), lora->rank, lora->alpha, lora->dropout,
                     textsAttr(lora->targets), textsAttr(lora->alsoTrain), spec.scope(),
                     spec.member ? spec.member->position * kLoraStreamsPerModel : 0);
    if (spec.quantizedBits)
      QuantizeWeightsOp::create(ops, at(spec.keyOf("quantize")), spec.quantizedBits, spec.scope());
    if (const std::optional<LowRankSplit> &split = spec.lowRankSplit)
      LowRankSplitOp::create(ops, at(spec.keyOf("low_rank_split")), split->block, split->rank);
  }

  std::string lossKey() const {
    std::string task = job.model().keyOf("task");
    return job.states(task) ? task : job.model().keyOf("loss");
  }

  /// The labels are in the last data set.
  std::string labelsName() const {
    return job.dataSets.size() > 1 ? fmt::format("{}/{}", job.dataSets.back().name, kLabelsInput)
                                   : std::string(kLabelsInput);
  }

  Status freeze() {
    for (const Model &spec : job.models)
      NEB_TRY(freeze(spec));
    auto trains = [](VariableOp weight) { return weight.getKind() == VariableKind::Weight; };
    if (llvm::none_of(job.models, [](const Model &spec) { return spec.lora.has_value(); }) &&
        llvm::none_of(module.getOps<VariableOp>(), trains))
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
      if (variable.isParameter() && variable.getScope() == spec.scope()) {
        weights.push_back(variable);
        names.push_back(variable.withoutScope(variable.getName()).str());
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
    std::vector outputs{spec.loss == Loss::GraphOutput ? spec.lossOutput : model.outputs.front()};
    if (hasPenalty())
      outputs.emplace_back(kPenaltyOutput);
    if (spec.loss == Loss::GraphOutput && spec.keepsLogits && hasOutput(kPredictionsOutput))
      outputs.emplace_back(kPredictionsOutput);
    llvm::append_range(outputs, listScores());
    if (const std::string &best = job.train.settings.keepBest;
        llvm::is_contained(spec.scores, best) && !hasOutput(best))
      return badInput(R"({}: with this data the task has no {}; try keep_best = "loss")",
                      job.where("train.keep_best"), best);
    if (!spec.targetsOutput.empty())
      outputs.push_back(spec.targetsOutput);
    for (const std::string &name : outputs)
      if (!llvm::is_contained(model.outputs, name))
        return badInput("{}: the model has no output \"{}\"; it has {}",
                        job.where(name == spec.lossOutput ? lossKey() : spec.keyOf("targets")),
                        name, fmt::join(model.outputs, ", "));
    return outputs;
  }

  Result<GraphOp> addGraph(const Bucket &bucket, double fill, ArrayRef<std::string> outputs) {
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
    if (data && job.model().loss != Loss::GraphOutput)
      NEB_TRY(addLabels(graph, bucket, graph.findOutput(outputs.front())));
    if (!data)
      return graph;
    NEB_TRY(addMaskable(graph));
    if (fill < 1)
      graph.setFillAttr(ops.getF64FloatAttr(fill));
    for (InputOp input : graph.getOps<InputOp>()) {
      if (input.getRole() == InputRole::Batch)
        continue;
      input.setInTrainAttr(describeStored(input, data->train));
      if (data->eval)
        input.setInEvalAttr(describeStored(input, *data->eval));
      // Whatever the model calls it, what holds more than zeros and ones is data.
      for (StoredAttr stored : {input.getInTrainAttr(), input.getInEvalAttr()})
        if (stored && (stored.getLeast().value_or(0) < 0 || stored.getMost().value_or(0) > 1))
          input.setRole(InputRole::Data);
      if (job.isEnsemble())
        input.setHoldersAttr(textsAttr(job.dataSets[input.getPaired()].holders));
    }
    return graph;
  }

  StoredAttr describeStored(InputOp input, const Split &split) {
    auto found = split.tensors.find(std::string_view(input.getName()));
    if (found == split.tensors.end() || std::ssize(found->second.spec.shape) != rankOf(input))
      return {};
    const TensorSummary &tensor = found->second;
    return StoredAttr::get(ops.getContext(), split.origin,
                           ops.getDenseI64ArrayAttr(tensor.spec.shape), tensor.min, tensor.max);
  }

  /// Data for a masked language model says how training is to mask it anew.
  Status addMaskable(GraphOp graph) {
    std::string labelsInput = labelsName();
    std::string prefix = labelsInput.substr(0, labelsInput.size() - kLabelsInput.size());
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
    auto maskable = InputOp::create(atStart, at(lossKey()), typeOf(ids).clone(ops.getI1Type()),
                                    InputRole::Data, found->first);
    maskable.setPaired(job.dataSets.size() - 1);
    const Masking &masking = *found->second.masking;
    maskable.setMaskRuleAttr(MaskRuleAttr::get(ops.getContext(), ids.getName(), labels.getName(),
                                               ops.getF64FloatAttr(masking.probability),
                                               masking.maskId, masking.vocabulary));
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
    if (isClasses && job.train.settings.keepBest == kClassScores[0] && shape.back() != 2)
      return badInput(R"({}: f1 is for two classes, and there are {}; try "macro_f1")",
                      job.where("train.keep_best"), shape.back());
    NEB_ASSIGN(std::vector<int64_t> labels,
               fitLabels(model.inputs, *data, labelsName(), job.model().loss, bucket,
                         shape.drop_back(isClasses ? 1 : 0)));
    if (graph.findInput(labelsName()))
      return {};
    Type element = isClasses ? Type(ops.getI32Type()) : Type(ops.getF32Type());
    auto atStart = OpBuilder::atBlockBegin(graph.getBody());
    InputOp::create(atStart, at(lossKey()), RankedTensorType::get(labels, element), InputRole::Data,
                    labelsName())
        .setPaired(job.dataSets.size() - 1);
    if (weighsLabels()) {
      NEB_ASSIGN(std::vector<int64_t> weights,
                 fitLabels(model.inputs, *data, kLabelWeightsInput, Loss::MeanSquaredError, bucket,
                           shape.drop_back()));
      InputOp::create(atStart, at(lossKey()), RankedTensorType::get(weights, ops.getF32Type()),
                      InputRole::Data, kLabelWeightsInput);
    }
    return {};
  }

  ModuleOp module;
  const ModelSource &model;
  const Manifest *data;
};

} // namespace

Result<OwningOpRef<ModuleOp>> buildModule(MLIRContext &context, const Job &job,
                                          const ModelSource &model, const Manifest *data,
                                          const Batching &batching) {
  context.loadDialect<NebDialect>();
  OwningOpRef<ModuleOp> module = ModuleOp::create(locationOf(&context, job.where("")));
  NEB_TRY(ModuleBuilder(*module, job, model, data).build(batching));
  return module;
}

Status checkLimits(ModuleOp module, int64_t dataSet, const Manifest &data) {
  // Labels may index a symbolic axis, as an answer's position does. Then the limit grows with the
  // bucket, and only the largest holds for all rows.
  llvm::MapVector<StringRef, int64_t> limits;
  for (GraphOp graph : module.getOps<GraphOp>())
    for (InputOp input : graph.getOps<InputOp>())
      if (std::optional<int64_t> limit = input.getLimit(); limit && graph.getData() == dataSet)
        limits[input.getName()] = std::max(limits[input.getName()], *limit);
  for (auto [name, limit] : limits)
    NEB_TRY(checkLimit(data, name, limit));
  return {};
}

} // namespace neb::job
