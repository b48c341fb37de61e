#include "backends/onnx/Export.h"

#include "backends/onnx/Translator.h"
#include "ir/Decompose.h"

using namespace mlir;

namespace neb::onnx_export {
namespace {

std::string resultName(StageOp stage, size_t index) {
  return fmt::format("{}:{}", stage.getName().str(), index);
}

/// An operand is named after its source, so that one stage's outputs feed the next by name.
std::string operandName(StageOp stage, unsigned index) {
  Value source = stage.getOperand(index);
  while (auto transfer = source.getDefiningOp<TransferOp>())
    source = transfer.getInput();
  if (auto input = source.getDefiningOp<InputOp>())
    return input.getName().str();
  if (auto earlier = source.getDefiningOp<StageOp>())
    return resultName(earlier, cast<OpResult>(source).getResultNumber());
  return fmt::format("{}:operand{}", stage.getName().str(), index);
}

struct Port {
  std::string name;
  Value value;
};

/// Turns a stage's body into a function from named inputs to named outputs.
class StageExporter {
public:
  explicit StageExporter(StageOp stage) : stage(stage), copy(stage.clone()) {
    for (BlockArgument argument : body().getArguments())
      inputs.push_back({operandName(stage, argument.getArgNumber()), argument});
    decomposeAll(*copy, isTranslatedWhole);
    replaceVariables();
    cutAtSvds();
  }

  Result<std::vector<std::string>> write() {
    std::vector<std::string> models;
    for (int depth = 0; depth <= deepest; ++depth) {
      NEB_ASSIGN(models.emplace_back(), writeModel(depth));
    }
    return models;
  }

private:
  Block &body() { return *copy->getBody(); }

  void replaceVariables() {
    llvm::MapVector<StringRef, Value> before, after;
    for (Operation &op : llvm::make_early_inc_range(body())) {
      FlatSymbolRefAttr name = accessedVariable(&op);
      if (!name)
        continue;
      Value accessed = isa<ReadOp>(op) ? op.getResult(0) : op.getOperand(0);
      Value &old = before[name.getValue()];
      if (!old) {
        old = body().addArgument(accessed.getType(), op.getLoc());
        inputs.push_back({name.getValue().str(), old});
      }
      OpBuilder ops(&op);
      if (isa<ReadOp>(op)) {
        accessed.replaceAllUsesWith(old);
      } else {
        Value &latest = after.try_emplace(name.getValue(), old).first->second;
        latest = isa<WriteOp>(op) ? accessed : Builder(ops, op.getLoc()).add(latest, accessed);
      }
      op.erase();
    }
    for (auto [index, value] : llvm::enumerate(body().getTerminator()->getOperands()))
      outputs.push_back({resultName(stage, index), value});
    for (auto [name, value] : after)
      outputs.push_back({name.str() + ":next", value});
  }

  /// A value's depth is the number of SVDs on the way to it, and so the model that gives it.
  void cutAtSvds() {
    int count = 0;
    for (Operation &op : body()) {
      int depth = 0;
      for (Value operand : op.getOperands())
        depth = std::max(depth, depths.lookup(operand));
      if (auto svd = dyn_cast<SvdOp>(op)) {
        std::string name = fmt::format("{}:svd{}", stage.getName().str(), count++);
        outputs.push_back({name, svd.getInput()});
        inputs.push_back({name + ".left", svd.getLeft()});
        inputs.push_back({name + ".values", svd.getValues()});
        inputs.push_back({name + ".right", svd.getRight()});
        deepest = std::max(deepest, ++depth);
      }
      for (Value result : op.getResults())
        depths[result] = depth;
    }
  }

  Result<std::string> writeModel(int depth) {
    auto isOwn = [&](const Port &output) { return depths.lookup(output.value) == depth; };
    DenseSet<Value> needed;
    for (const Port &output : llvm::make_filter_range(outputs, isOwn))
      needed.insert(output.value);
    SmallVector<Operation *> ops;
    for (Operation &op : llvm::reverse(body().without_terminator())) {
      if (!isa<SvdOp>(op) && needed.contains(op.getResult(0))) {
        ops.push_back(&op);
        needed.insert_range(op.getOperands());
      }
    }

    Graph graph(stage.getName());
    Translator translator(graph);
    llvm::StringMap<Tensor> declared;
    for (const auto &[name, value] : inputs) {
      if (!needed.contains(value))
        continue;
      if (!declared.contains(name))
        declared[name] = graph.input(name, typeOf(value));
      translator.bind(value, declared[name]);
    }
    for (Operation *op : llvm::reverse(ops))
      if (!translator.translate(op))
        return badInput("stage \"{}\" holds {}, which has no form in ONNX", stage.getName().str(),
                        op->getName().getStringRef().str());
    for (const Port &output : llvm::make_filter_range(outputs, isOwn))
      graph.output(output.name, translator.whole(output.value));
    return graph.serialize();
  }

  StageOp stage;
  OwningOpRef<StageOp> copy;
  std::vector<Port> inputs, outputs;
  DenseMap<Value, int> depths;
  int deepest = 0;
};

} // namespace

Result<std::vector<std::string>> exportStage(StageOp stage) { return StageExporter(stage).write(); }

} // namespace neb::onnx_export
