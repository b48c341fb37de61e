#include "frontends/job/Joining.h"

#include "ir/Builder.h"
#include "support/Names.h"
#include "support/Safetensors.h"

#include <fmt/format.h>

using namespace mlir;

namespace neb::job {
namespace {

using AxisSizes = std::map<std::string, int64_t>;

std::string describeType(Value value) { return describe(specOf(value.getType())); }

/// Gives the symbolic axes of `input` the sizes that `value` has.
Status measureAxes(const ModelInput &input, Value value, AxisSizes &sizes) {
  ArrayRef<int64_t> shape = shapeOf(value);
  if (shape.size() != input.shape.size())
    return badInput("takes \"{}\" with {} axes, but gets {}", input.name, input.shape.size(),
                    describeType(value));
  for (auto [index, axis, size] : llvm::enumerate(input.shape, shape)) {
    int64_t known = axis.size ? *axis.size : sizes.try_emplace(axis.symbol, size).first->second;
    if (known == size)
      continue;
    std::string where =
        !axis.size
            ? fmt::format("along \"{}\"; if two axes can differ, name them apart", axis.symbol)
        : index == 0 ? "rows; set train.micro_batches to give that, or export a dynamic batch axis"
                     : fmt::format("along axis {}", index);
    return badInput("gets {} for \"{}\", but needs {} {}", describeType(value), input.name, known,
                    where);
  }
  return {};
}

Status checkType(InputOp input, Value value) {
  if (input.getType() == value.getType())
    return {};
  return badInput("takes \"{}\" as {}, but gets {}", input.getName().str(), describeType(input),
                  describeType(value));
}

/// Completes a message that starts with a verb.
Status blameModel(const Job &job, const Model &model, const Status &status) {
  if (status)
    return {};
  return badInput("{}: model \"{}\" {}", job.where(model.keyOf("from")), model.member->name,
                  status.error().message);
}

Status checkRenames(const Member &member, std::span<const std::string> inputs) {
  for (const std::string &name : llvm::make_first_range(member.renames))
    if (!llvm::is_contained(inputs, name))
      return badInput("has \"{}\" in model.inputs, but takes only {}{}", name,
                      fmt::join(inputs, ", "), suggestNearest(name, inputs));
  return {};
}

std::vector<std::string> namesOf(std::span<const ModelInput> inputs) {
  std::vector<std::string> names;
  names.reserve(inputs.size());
  for (const ModelInput &input : inputs)
    names.push_back(input.name);
  return names;
}

/// One model of a chain.
struct Piece {
  Model spec;
  ModelSource source;
  /// Its inputs are fed by the piece before it, or else come from the data under this prefix.
  std::vector<ModelInput> fed, fromData;
  std::string dataPrefix;
  int64_t paired = 0; ///< The number of its data set within the part.

  OwningOpRef<ModuleOp> declareApart(ModuleOp module) const {
    OwningOpRef<ModuleOp> scratch = ModuleOp::create(module.getLoc());
    source.declareVariables(*scratch);
    return scratch;
  }

  std::vector<std::string> wantedOutputs() const {
    std::vector<std::string> names;
    for (const ModelInput &input : fed)
      if (std::string name = spec.member->outputFor(input.name); !llvm::is_contained(names, name))
        names.push_back(name);
    return names;
  }
};

Status sortInputs(Piece &piece, const Piece *before) {
  const Member &member = *piece.spec.member;
  if (before)
    NEB_TRY(checkRenames(member, namesOf(piece.source.inputs)));
  for (const ModelInput &input : piece.source.inputs) {
    std::string output = member.outputFor(input.name);
    bool isFed = before && llvm::is_contained(before->source.outputs, output);
    if (before && !isFed && (member.data.empty() || output != input.name))
      return badInput("takes \"{}\", but \"{}\" has no output \"{}\"; it has {}", input.name,
                      before->spec.member->name, output, fmt::join(before->source.outputs, ", "));
    (isFed ? piece.fed : piece.fromData).push_back(input);
  }
  if (before && piece.fed.empty())
    return badInput("has no input named as an output of \"{}\" ({}); pair them in model.inputs",
                    before->spec.member->name, fmt::join(before->source.outputs, ", "));
  return {};
}

/// Moves the ops of `graph`, which is `piece` alone, to the end of `whole`, whose outputs feed it.
Status splice(const Piece &piece, StringRef cloud, GraphOp graph, GraphOp whole) {
  SmallVector<OutputOp> taken(whole.getOps<OutputOp>());
  for (InputOp input : llvm::make_early_inc_range(graph.getOps<InputOp>())) {
    std::string name = input.getName().str();
    Value value;
    if (input.getRole() == InputRole::Batch) {
      value = getBatchInput(whole, name);
    } else if (std::ranges::count(piece.fed, name, &ModelInput::name) > 0) {
      value = whole.findOutput(piece.spec.member->outputFor(name)).getValue();
      for (Operation *user : input->getUsers())
        user->setDiscardableAttr(kStartsInAttr, StringAttr::get(user->getContext(), cloud));
    } else {
      input.setName(piece.dataPrefix + name);
      input.setPaired(piece.paired);
      continue;
    }
    NEB_TRY(checkType(input, value));
    input.replaceAllUsesWith(value);
    input.erase();
  }
  for (OutputOp output : taken)
    output.erase();
  for (ReadOp read : graph.getOps<ReadOp>())
    read.setVariable(piece.spec.prefix() + read.getVariable().str());
  whole.getBody()->getOperations().splice(whole.getBody()->end(), graph.getBody()->getOperations());
  return {};
}

Result<GraphOp> importChain(const Job &job, ArrayRef<Piece> pieces, ModuleOp module, StringRef name,
                            const AxisSizes &sizes, ArrayRef<std::string> outputs) {
  const ModelInput::Axis &rowAxis = pieces.front().fromData.front().shape.front();
  auto ops = OpBuilder::atBlockEnd(module.getBody());
  auto whole = GraphOp::create(ops, module.getLoc(), GraphMode::Forward, name,
                               rowAxis.size ? *rowAxis.size : sizes.at(rowAxis.symbol));
  for (auto [index, piece] : llvm::enumerate(pieces)) {
    AxisSizes own;
    for (const ModelInput &input : piece.fromData)
      for (const ModelInput::Axis &axis : input.shape)
        if (!axis.size)
          own[axis.symbol] = sizes.at(piece.dataPrefix + axis.symbol);
    for (const ModelInput &input : piece.fed) {
      OutputOp output = whole.findOutput(piece.spec.member->outputFor(input.name));
      NEB_TRY(blameModel(job, piece.spec, measureAxes(input, output.getValue(), own)));
    }
    std::vector<std::string> wanted =
        index + 1 < pieces.size() ? pieces[index + 1].wantedOutputs() : outputs.vec();
    OwningOpRef<ModuleOp> scratch = piece.declareApart(module);
    NEB_ASSIGN(GraphOp graph, piece.source.importGraph(*scratch, name, own, wanted));
    NEB_TRY(blameModel(job, piece.spec,
                       splice(piece, job.clouds[piece.spec.member->cloud].name, graph, whole)));
  }
  return whole;
}

Status checkPaired(const Split &first, const Split &second) {
  if (first.rows == second.rows)
    return {};
  return badInput("{} has {} rows, but it is paired row by row with {}, which has {}",
                  second.origin, second.rows, first.origin, first.rows);
}

void addBeside(Split &joined, const Split &split, const std::string &prefix) {
  for (const auto &[name, tensor] : split.tensors)
    joined.tensors[prefix + name] = tensor;
  for (const auto &[axis, lengths] : split.lengths)
    joined.lengths[prefix + axis] = lengths;
  joined.origin += ", paired with " + split.origin;
}

Value streamed(GraphOp graph, StringRef input) {
  return graph.findOutput((kStreamPrefix + input).str()).getValue();
}

} // namespace

Result<ModelSource> joinModels(const Job &job, std::vector<ModelSource> models) {
  std::vector<Piece> pieces;
  ModelSource joined{.outputs = models.back().outputs};
  for (auto [spec, source] : llvm::zip_equal(job.models, models)) {
    Piece piece{spec, std::move(source)};
    NEB_TRY(blameModel(job, spec, sortInputs(piece, pieces.empty() ? nullptr : &pieces.back())));
    piece.dataPrefix = pieces.empty() ? "" : spec.member->data + "/";
    if (const Data *own = job.findData(spec.member->data))
      piece.paired = own - job.dataSets.data();
    for (ModelInput input : piece.fromData) {
      input.name.insert(0, piece.dataPrefix);
      for (ModelInput::Axis &axis : input.shape)
        axis.symbol.insert(0, axis.size ? "" : piece.dataPrefix);
      joined.inputs.push_back(std::move(input));
    }
    pieces.push_back(std::move(piece));
  }
  if (pieces.front().fromData.empty())
    return badInput("{}: the model has no inputs", job.where(job.models[0].keyOf("source")));

  joined.declareVariables = [pieces](ModuleOp module) {
    for (const Piece &piece : pieces) {
      OwningOpRef<ModuleOp> scratch = piece.declareApart(module);
      for (VariableOp variable : llvm::make_early_inc_range(scratch->getOps<VariableOp>())) {
        variable.setSymName(piece.spec.prefix() + variable.getName().str());
        variable.setScope(piece.spec.scope());
        variable->moveBefore(module.getBody(), module.getBody()->end());
      }
    }
  };
  joined.importGraph = std::bind_front(importChain, job, pieces);
  return joined;
}

Result<Manifest> joinManifests(const Job &job, std::span<const Manifest> sets) {
  Manifest joined = sets.front();
  for (auto [spec, set] : llvm::drop_begin(llvm::zip_equal(job.dataSets, sets))) {
    if (set.eval.has_value() != joined.eval.has_value())
      return badInput("{}: the data sets \"{}\" and \"{}\" are paired, so both or neither need "
                      "evaluation data",
                      job.where("data"), job.data().name, spec.name);
    for (auto [first, second] : llvm::zip(sets.front().splits(), set.splits()))
      NEB_TRY(checkPaired(*first, *second));
    addBeside(joined.train, set.train, spec.name + "/");
    if (set.eval)
      addBeside(*joined.eval, *set.eval, spec.name + "/");
  }
  return joined;
}

std::vector<std::string> streamedInputs(const Model &consumer, const ModelSource &source) {
  std::vector<std::string> names = namesOf(source.inputs);
  if (consumer.loss != Loss::GraphOutput && !llvm::is_contained(names, kLabelsInput))
    names.emplace_back(kLabelsInput);
  return names;
}

Result<ModelSource> withStream(const Job &job, ModelSource producer, const Model &consumer,
                               const std::vector<std::string> &inputs) {
  const Member &member = *consumer.member;
  NEB_TRY(blameModel(job, consumer, checkRenames(member, inputs)));
  for (const std::string &input : inputs)
    if (!llvm::is_contained(producer.outputs, member.outputFor(input)))
      NEB_TRY(blameModel(job, consumer,
                         badInput("takes \"{}\", but \"{}\" has no output \"{}\"; it has {}", input,
                                  job.model().member->name, member.outputFor(input),
                                  fmt::join(producer.outputs, ", "))));
  producer.importGraph = [member, inputs, import = producer.importGraph](
                             ModuleOp module, StringRef name, const AxisSizes &sizes,
                             ArrayRef<std::string> outputs) -> Result<GraphOp> {
    std::vector<std::string> all = outputs;
    for (const std::string &input : inputs)
      if (!llvm::is_contained(all, member.outputFor(input)))
        all.push_back(member.outputFor(input));
    NEB_ASSIGN(GraphOp graph, import(module, name, sizes, all));
    auto ops = OpBuilder::atBlockEnd(graph.getBody());
    for (const std::string &input : inputs) {
      OutputOp output = graph.findOutput(member.outputFor(input));
      OutputOp::create(ops, output.getLoc(), std::string(kStreamPrefix) + input, output.getValue());
    }
    for (const std::string &extra : llvm::drop_begin(all, outputs.size()))
      graph.findOutput(extra).erase();
    return graph;
  };
  return producer;
}

Result<StreamedModel> fitToStreams(const Job &job, ModelSource consumer,
                                   ArrayRef<ModuleOp> producers) {
  for (const ModelInput &input : consumer.inputs)
    if (input.shape.empty())
      NEB_TRY(blameModel(job, job.model(),
                         badInput("takes the scalar \"{}\", but each tensor of a stream needs a "
                                  "first axis for the rows",
                                  input.name)));
  Batching batching;
  for (ModuleOp producer : producers)
    batching.microBatches += findOp<ScheduleOp>(producer).getMicroBatches();
  // For the axes and rows of each bucket: its share, and the producers' graphs that feed it.
  std::map<std::pair<int64_t, AxisSizes>, std::pair<double, SmallVector<GraphOp>>> feeds;
  for (ModuleOp producer : producers) {
    double part = double(findOp<ScheduleOp>(producer).getMicroBatches()) / batching.microBatches;
    for (GraphOp graph : producer.getOps<GraphOp>()) {

      auto rows = static_cast<int64_t>(graph.getRows());
      AxisSizes sizes;
      for (const ModelInput &input : consumer.inputs)
        if (!input.shape[0].size)
          sizes[input.shape[0].symbol] = rows;
      AxisSizes rowAxes = sizes;
      for (const ModelInput &input : consumer.inputs)
        NEB_TRY(
            blameModel(job, job.model(), measureAxes(input, streamed(graph, input.name), sizes)));
      std::erase_if(sizes, [&](const auto &axis) { return rowAxes.contains(axis.first); });
      auto &[share, graphs] = feeds[{rows, sizes}];
      share += part * graph.getShareAttr().getValueAsDouble();
      graphs.push_back(graph);
    }
  }
  for (const auto &[shape, feed] : feeds)
    batching.buckets.push_back({shape.first, shape.second, feed.first});
  batching.rows = batching.buckets.back().rows;

  bool takesLabels = job.model().loss != Loss::GraphOutput;
  consumer.importGraph = [job, feeds, takesLabels, import = consumer.importGraph](
                             ModuleOp module, StringRef name, const AxisSizes &sizes,
                             ArrayRef<std::string> outputs) -> Result<GraphOp> {
    NEB_ASSIGN(GraphOp graph, import(module, name, sizes, outputs));
    if (job.model().needsExactRows() && graph.getRows() > 1 &&
        sizeOf(graph.findOutput(outputs.front()).getValue()) == 1)
      NEB_TRY(blameModel(job, job.model(),
                         badInput("gives one number as its loss, which would count the filler rows "
                                  "of a stream; give the loss of each row")));
    const auto &[share, graphs] = llvm::find_if(feeds, [&](const auto &feed) {
                                    return std::cmp_equal(feed.first.first, graph.getRows()) &&
                                           std::ranges::includes(sizes, feed.first.second);
                                  })->second;
    if (auto ops = OpBuilder::atBlockBegin(graph.getBody());
        takesLabels && !graph.findInput(kLabelsInput))
      InputOp::create(ops, graph.getLoc(), streamed(graphs[0], kLabelsInput).getType(),
                      InputRole::Data, kLabelsInput);
    for (GraphOp feeding : graphs)
      for (InputOp input : graph.getOps<InputOp>())
        if (input.getRole() != InputRole::Batch)
          NEB_TRY(
              blameModel(job, job.model(), checkType(input, streamed(feeding, input.getName()))));
    return graph;
  };
  return StreamedModel{std::move(consumer), std::move(batching)};
}

} // namespace neb::job
