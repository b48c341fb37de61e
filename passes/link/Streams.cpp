#include "passes/link/Streams.h"

#include "ir/Indices.h"
#include "passes/Passes.h"
#include "passes/Stages.h"

using namespace mlir;

namespace neb {
namespace {

/// Drops the results that nobody reads any more, and what only served them.
void prune(GraphOp graph) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(*graph.getBody()))) {
    auto stage = dyn_cast<StageOp>(op);
    if (!stage) {
      if (isa<InputOp, TransferOp>(op) && op.use_empty())
        op.erase();
      continue;
    }
    Block &body = *stage.getBody();
    SmallVector<Value> kept;
    for (OpResult result : llvm::reverse(stage->getResults())) {
      if (result.use_empty())
        body.getTerminator()->eraseOperand(result.getResultNumber());
      else
        kept.insert(kept.begin(), result);
    }
    if (kept.size() == stage.getNumResults())
      continue;
    eraseDeadOps(body);
    for (BlockArgument argument : llvm::to_vector(llvm::reverse(body.getArguments()))) {
      if (!argument.use_empty())
        continue;
      stage->eraseOperand(argument.getArgNumber());
      body.eraseArgument(argument.getArgNumber());
    }
    retypeStage(stage, kept);
  }
}

OutputOp findStreamed(GraphOp producer, InputOp input) {
  return producer.findOutput((kStreamPrefix + input.getName()).str());
}

/// Null if the consumer has no graph for what `producer` streams.
GraphOp findBucketFor(GraphOp producer, ModuleOp consumer) {
  for (GraphOp graph : graphsOf(consumer, producer.getMode()))
    if (llvm::all_of(graph.getOps<InputOp>(), [&](InputOp input) {
          OutputOp streamed = findStreamed(producer, input);
          return streamed && streamed.getValue().getType() == input.getType();
        }))
      return graph;
  return {};
}

/// The input whose elements `value` holds unchanged, or null.
InputOp findUnchanged(Value value) {
  Operation *op = value.getDefiningOp();
  if (auto argument = dyn_cast<BlockArgument>(value))
    return findUnchanged(argument.getOwner()->getParentOp()->getOperand(argument.getArgNumber()));
  if (auto stage = dyn_cast<StageOp>(op))
    return findUnchanged(
        stage.getBody()->getTerminator()->getOperand(cast<OpResult>(value).getResultNumber()));
  if (isFloat(value) || elementTypeOf(value).isInteger(1))
    return {};
  if (isa<TransferOp, ConvertOp, ReshapeOp, TransposeOp, BroadcastOp>(op))
    return findUnchanged(op->getOperand(0));
  return dyn_cast<InputOp>(op);
}

/// The producer's own scores go: only the consumer is scored.
void appendGraph(GraphOp graph, GraphOp consumer) {
  SmallVector<OutputOp> own(graph.getOps<OutputOp>());
  llvm::erase_if(own, checksIndex);
  auto ops = OpBuilder::atBlockEnd(graph.getBody());
  IRMapping mapping;
  for (Operation &op : *consumer.getBody()) {
    auto input = dyn_cast<InputOp>(op);
    if (!input) {
      // Predictions are stored by the rows of one data set.
      if (auto output = dyn_cast<OutputOp>(op); !output || output.getName() != "predictions")
        ops.clone(op, mapping);
      continue;
    }
    Value value = findStreamed(graph, input).getValue();
    if (InputOp given = findUnchanged(value); given && input.getLimit())
      given.setLimit(std::min(*input.getLimit(), given.getLimit().value_or(*input.getLimit())));
    if (StringRef source = deviceOf(value); source != input.getDevice())
      value =
          TransferOp::create(ops, input.getLoc(), value, source, *input.getDevice(), /*exact=*/true,
                             /*row_stride=*/0, input.getName(), input.getLimit().value_or(0));
    mapping.map(input.getResult(), value);
  }
  for (OutputOp output : own)
    output.erase();
  prune(graph);
}

} // namespace

void qualifyByModel(ModuleOp program, bool isLast) {
  StringRef model = findOp<LossOp>(program).getScope();
  // Whatever serves a weight has the model's name already.
  llvm::StringMap<std::string> sums;
  for (VariableOp variable : program.getOps<VariableOp>())
    if ((variable.getKind() == VariableKind::Accumulator || variable.describesData()) &&
        !variable.getOf())
      variable.setSymName(sums[variable.getName()] = (model + "/" + variable.getName()).str());
  program.walk([&](Operation *op) {
    llvm::TypeSwitch<Operation *>(op)
        .Case<ReadOp, WriteOp, AccumulateOp>([&](auto access) {
          if (auto sum = sums.find(access.getVariable()); sum != sums.end())
            access.setVariable(sum->second);
        })
        .Case([&](GraphOp graph) { graph.setSymName((model + "." + graph.getName()).str()); })
        .Case([&](StageOp stage) { stage.setName((model + "." + stage.getName()).str()); });
  });
  for (OutputOp output :
       llvm::to_vector(graphsOf(program, GraphMode::Update)[0].getOps<OutputOp>())) {
    if (output.getName() != StringRef(kLossOutput) &&
        output.getName() != StringRef(kGradientNormOutput))
      continue;
    if (isLast)
      OpBuilder(output).clone(*output);
    output.setName((output.getName() + "." + model).str());
  }
}

LogicalResult appendConsumer(ModuleOp producer, ModuleOp consumer) {
  for (GraphOp graph : producer.getOps<GraphOp>()) {
    if (graph.getMode() == GraphMode::Update)
      continue;
    GraphOp bucket = findBucketFor(graph, consumer);
    if (!bucket)
      return graph.emitOpError("streams what no graph of the last part takes");
    appendGraph(graph, bucket);
  }
  return success();
}

} // namespace neb
