#include "passes/link/Streams.h"

#include "ir/Ensemble.h"
#include "ir/Indices.h"
#include "passes/Passes.h"
#include "passes/replicate/Attributes.h"

using namespace mlir;

namespace neb {
namespace {

/// A copy in which no graph, stage, total or figure of the update is named as another program's.
/// The model's own variables are so already.
OwningOpRef<ModuleOp> qualify(const NamedProgram &program, bool isLast) {
  OwningOpRef<ModuleOp> copy = ModuleOp(program.module).clone();
  auto variableName = [&](StringRef name) {
    return name.starts_with("neb.") ? (program.name + "/" + name).str() : name.str();
  };
  copy->walk([&](Operation *op) {
    llvm::TypeSwitch<Operation *>(op)
        .Case([&](VariableOp variable) { variable.setSymName(variableName(variable.getName())); })
        .Case<ReadOp, WriteOp, AccumulateOp>(
            [&](auto access) { access.setVariable(variableName(access.getVariable())); })
        .Case([&](GraphOp graph) { graph.setSymName(linkedNameOf(program.name, graph.getName())); })
        .Case([&](StageOp stage) { stage.setName(linkedNameOf(program.name, stage.getName())); });
  });
  for (OutputOp output :
       llvm::to_vector(graphsOf(*copy, GraphMode::Update)[0].getOps<OutputOp>())) {
    if (output.getName() != "loss" && output.getName() != "gradient_norm")
      continue;
    if (isLast)
      OpBuilder(output).clone(*output);
    output.setName((output.getName() + "." + program.name).str());
  }
  return copy;
}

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
    OpBuilder ops(stage);
    auto shorter = StageOp::create(ops, stage.getLoc(), ValueRange(kept).getTypes(),
                                   stage.getInputs(), stage->getAttrs());
    shorter.getRegion().takeBody(stage.getRegion());
    for (auto [old, result] : llvm::zip(kept, shorter.getResults()))
      old.replaceAllUsesWith(result);
    stage.erase();
  }
}

OutputOp findStreamed(GraphOp producer, InputOp input) {
  return producer.findOutput((kStreamPrefix + input.getName()).str());
}

GraphOp findBucketFor(GraphOp producer, ModuleOp consumer) {
  return *llvm::find_if(consumer.getOps<GraphOp>(), [&](GraphOp graph) {
    return graph.getMode() == producer.getMode() &&
           llvm::all_of(graph.getOps<InputOp>(), [&](InputOp input) {
             return findStreamed(producer, input).getValue().getType() == input.getType();
           });
  });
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
void appendConsumer(GraphOp graph, GraphOp consumer) {
  SmallVector<OutputOp> own(graph.getOps<OutputOp>());
  llvm::erase_if(own, isIndexCheck);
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
    if (StringRef source = value.getDefiningOp<StageOp>().getCloud(); source != input.getCloud()) {
      auto transfer =
          TransferOp::create(ops, input.getLoc(), value, source, *input.getCloud(), /*exact=*/true);
      transfer->setDiscardableAttr(kCarriesAttr, input.getNameAttr());
      if (input.getLimit())
        transfer->setDiscardableAttr(kLimitAttr, input.getLimitAttr());
      value = transfer;
    }
    mapping.map(input.getResult(), value);
  }
  for (OutputOp output : own)
    output.erase();
  prune(graph);
}

class Linker {
public:
  explicit Linker(ModuleOp whole) : whole(whole) {}

  /// The first program to use a cloud or a link describes it.
  void take(ModuleOp part, bool hasData) {
    for (Operation &op : llvm::make_early_inc_range(*part.getBody())) {
      auto graph = dyn_cast<GraphOp>(op);
      auto link = dyn_cast<LinkOp>(op);
      if (auto cloud = dyn_cast<CloudOp>(op))
        takeCloud(cloud, hasData);
      else if (isa<VariableOp>(op) ||
               (graph && (hasData || graph.getMode() == GraphMode::Update)) ||
               (link && !findLink(whole, link.getFirst(), link.getSecond())))
        append(&op);
    }
  }

private:
  void append(Operation *op) { op->moveBefore(whole.getBody(), whole.getBody()->end()); }

  void takeCloud(CloudOp cloud, bool hasData) {
    if (!hasData)
      cloud.setAccess(DataAccess::Shared);
    auto known = whole.lookupSymbol<CloudOp>(cloud.getName());
    if (!known)
      return append(cloud);
    if (cloud.getAccess() == DataAccess::Owner || !known.mayHoldData())
      known.setAccess(cloud.getAccess());
    known.setInFlight(std::max(*known.getInFlight(), *cloud.getInFlight()));
  }

  ModuleOp whole;
};

} // namespace

void boundStreamedInputs(ModuleOp producer, ModuleOp consumer) {
  for (GraphOp graph : producer.getOps<GraphOp>()) {
    if (graph.getMode() == GraphMode::Update)
      continue;
    for (InputOp taken : findBucketFor(graph, consumer).getOps<InputOp>())
      if (InputOp given = findUnchanged(findStreamed(graph, taken).getValue());
          given && taken.getLimit())
        given.setLimit(std::min(*taken.getLimit(), given.getLimit().value_or(*taken.getLimit())));
  }
}

OwningOpRef<ModuleOp> linkStreams(ArrayRef<NamedProgram> producers, const NamedProgram &consumer) {
  OwningOpRef<ModuleOp> whole = ModuleOp::create(consumer.module->getLoc());
  whole->getOperation()->setAttrs(consumer.module->getAttrs());
  Linker linker(*whole);
  OwningOpRef<ModuleOp> last = qualify(consumer, /*isLast=*/true);
  for (const NamedProgram &producer : producers) {
    OwningOpRef<ModuleOp> part = qualify(producer, /*isLast=*/false);
    for (GraphOp graph : part->getOps<GraphOp>()) {
      if (graph.getMode() == GraphMode::Update)
        continue;
      appendConsumer(graph, findBucketFor(graph, *last));
      graph->setDiscardableAttr(kDataAttr, mlir::Builder(graph).getI64IntegerAttr(producer.data));
    }
    linker.take(*part, /*hasData=*/true);
  }
  linker.take(*last, /*hasData=*/false);
  return whole;
}

} // namespace neb
