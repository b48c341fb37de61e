#include "ir/Builder.h"
#include "ir/Decompose.h"
#include "ir/Indices.h"
#include "ir/Surveys.h"
#include "passes/Passes.h"
#include "passes/analysis/Provenance.h"
#include "passes/analysis/Rows.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_ATTACHLOSSPASS
#include "passes/Passes.h.inc"

namespace {

/// What the graphs put out. Training uses only the first two.
struct Scores {
  Value lossSum, targets, correct, predictions, classCounts;
};

void removeDropout(GraphOp graph) {
  for (Operation &op : *graph.getBody()) {
    if (auto dropout = dyn_cast<DropoutOp>(op))
      dropout.replaceAllUsesWith(dropout.getInput());
    if (auto attention = dyn_cast<AttentionOp>(op)) {
      attention.getDropoutKeysMutable().clear();
      attention.setRate(0);
      attention.setStream(0);
    }
  }
}

/// Each split has checks of its own, since it has its own range and padding.
void removeOtherModesChecks(GraphOp graph) {
  for (OutputOp output : llvm::make_early_inc_range(graph.getOps<OutputOp>()))
    if (output.getMode() != GraphMode::Forward && output.getMode() != graph.getMode())
      output.erase();
}

/// Builds one graph's loss at its end.
class LossBuilder {
public:
  LossBuilder(GraphOp graph, LossOp loss)
      : graph(graph), loss(loss), ops(OpBuilder::atBlockEnd(graph.getBody())),
        b(ops, loss.getLoc()) {}

  LogicalResult attach(const SymbolTable &symbols) {
    SmallVector<OutputOp> outputs(graph.getOps<OutputOp>());
    llvm::erase_if(outputs, checksIndex);
    OutputOp output = loss.getOutput()  ? graph.findOutput(*loss.getOutput())
                      : outputs.empty() ? OutputOp()
                                        : outputs.front();
    if (!output)
      return emitError(loss.getLoc())
             << "the model has no output \"" << loss.getOutput().value_or("") << "\"";
    if (!isFloat(output.getValue()))
      return emitError(loss.getLoc()) << "the loss needs floats, but output \"" << output.getName()
                                      << "\" holds " << elementTypeOf(output.getValue());

    FailureOr<Scores> scores = loss.getKind() == LossKind::CrossEntropy ? crossEntropy(output)
                               : loss.getKind() == LossKind::Mse        ? squaredError(output)
                                                                        : computedLoss(output);
    auto isStreamed = [](OutputOp op) { return op.getName().starts_with(kStreamPrefix); };
    if (failed(scores) ||
        failed(completeStream(llvm::filter_to_vector(outputs, isStreamed), symbols)))
      return failure();
    if (OutputOp penalty = isTraining() ? graph.findOutput(loss.getPenalty()) : OutputOp())
      scores->lossSum = b.add(scores->lossSum, shareOfPenalty(penalty, scores->targets));
    for (StringRef name : loss.getScores().getAsValueRange<StringAttr>()) {
      OutputOp score = graph.findOutput(name);
      if (!score)
        return emitError(loss.getLoc()) << "the model has no output \"" << name << "\"";
      if (failed(checkRows(score)))
        return failure();
      b.create<OutputOp>((kScoreSumPrefix + name).str(), total(score.getValue()));
    }
    if (OutputOp predictions = graph.findOutput(kPredictionsOutput);
        predictions && loss.getKeepLogits() && !scores->predictions)
      scores->predictions = predictions.getValue();
    for (OutputOp old : outputs)
      if (!isStreamed(old))
        old.erase();
    b.create<OutputOp>(kLossSumOutput, scores->lossSum);
    b.create<OutputOp>(kTargetsOutput, scores->targets);
    for (auto [name, value] : {std::pair(kCorrectOutput, scores->correct),
                               {kPredictionsOutput, scores->predictions},
                               {kClassCountsOutput, scores->classCounts}})
      if (value && !isTraining())
        b.create<OutputOp>(name, value);
    return success();
  }

private:
  bool isTraining() { return graph.getMode() == GraphMode::Train; }

  /// The update divides by the batch's targets, so the shares must add up to that many penalties.
  Value shareOfPenalty(OutputOp penalty, Value targets) {
    Value share = b.div(buildBatchSum(b, graph, targets), buildBatchFactor(b, graph));
    return b.mul(b.sumTo(penalty.getValue(), {}), share);
  }

  Value countClasses(Value logits, Value labels, Value predicted) {
    auto flags = [&](Value classes) {
      return b.convert(buildOneHot(b, logits, classes), elementTypeOf(logits));
    };
    Value wanted = flags(labels), said = b.mul(flags(predicted), b.sum(wanted, -1));
    int64_t rows = shapeOf(logits).front(), classes = shapeOf(logits).back();
    auto byRow = llvm::map_to_vector(std::array{wanted, said, b.mul(wanted, said)}, [&](Value all) {
      return b.sum(b.reshape(all, {rows, sizeOf(all) / rows / classes, classes}), 1);
    });
    return total(b.concat(byRow, 1), {3, classes});
  }

  /// Whoever takes a stream must also know which rows are real, and draw for them.
  LogicalResult completeStream(ArrayRef<OutputOp> stream, const SymbolTable &symbols) {
    if (stream.empty())
      return success();
    Provenance provenance(graph, symbols);
    for (OutputOp output : stream)
      if (isFloat(output.getValue()) && provenance[output.getValue()].learned)
        return emitError(loss.getLoc())
               << "a model with a loss of its own gets no gradient back, so it cannot send floats "
               << "that its weights made, as it would for \""
               << output.getName().drop_front(kStreamPrefix.size())
               << "\"; send integers or flags, or remove this loss to train it through the link";
    for (StringRef name : {kRowWeightsInput, kRowKeysInput})
      b.create<OutputOp>((kStreamPrefix + name).str(), getBatchInput(graph, name));
    return success();
  }

  FailureOr<Scores> crossEntropy(OutputOp output) {
    Value logits = output.getValue();
    if (rankOf(logits) < (loss.getShiftLabels() ? 3 : 2))
      return emitError(loss.getLoc())
             << "cross-entropy needs rows first and classes last, but output \"" << output.getName()
             << "\" has shape " << formatShape(shapeOf(logits));
    FailureOr<Value> given = findLabels(output, shapeOf(logits).drop_back());
    if (failed(given))
      return failure();
    if (isFloat(*given))
      return emitError(loss.getLoc(), "cross-entropy needs integer labels");
    Value labels = loss.getShiftLabels() ? shift(*given) : *given;

    Type real = elementTypeOf(logits);
    Value losses = b.create<CrossEntropyOp>(typeOf(labels).clone(real), logits, labels);
    Value classes = b.reshape(b.argmax(logits, -1), shapeOf(labels));
    classes = b.convert(classes, elementTypeOf(labels));
    Value counted = b.convert(b.compare(Predicate::Ge, labels, 0), real);
    if (InputOp weights = isTraining() ? graph.findInput(loss.getWeights()) : InputOp()) {
      counted = b.mul(counted, b.reshape(weights, shapeOf(labels)));
      losses = b.mul(losses, counted);
    }
    return Scores{total(losses), total(counted),
                  total(b.convert(b.compare(Predicate::Eq, classes, labels), real)),
                  loss.getKeepLogits() ? logits : classes,
                  loss.getCountsClasses() ? countClasses(logits, labels, classes) : Value()};
  }

  FailureOr<Scores> squaredError(OutputOp output) {
    Value values = output.getValue();
    FailureOr<Value> labels = findLabels(output, shapeOf(values));
    if (failed(labels))
      return failure();
    Value error = b.sub(values, b.convert(*labels, elementTypeOf(values)));
    return Scores{total(b.mul(error, error)), total(b.splatLike(values, 1)), {}, values};
  }

  FailureOr<Scores> computedLoss(OutputOp output) {
    Value value = output.getValue();
    if (StringRef name = loss.getTargets(); !name.empty()) {
      OutputOp targets = graph.findOutput(name);
      if (!targets)
        return emitError(loss.getLoc()) << "the model has no output \"" << name << "\"";
      if (failed(checkRows(output)) || failed(checkRows(targets)))
        return failure();
      return Scores{total(value), total(b.convert(targets.getValue(), elementTypeOf(value)))};
    }
    if (sizeOf(value) != 1) {
      if (failed(checkRows(output)))
        return failure();
      return Scores{total(value), total(b.splatLike(value, 1))};
    }
    // One number cannot leave filler rows out, so such a job has a bucket for every row count.
    // Micro-batches weigh by their targets, or else by their rows. A loss that is neither mean has
    // the whole batch in one; see `analyzeRows`.
    if (std::optional<CountedMean> mean = matchCountedMean(graph, value)) {
      Value sum = b.reshape(mean->sum, {});
      return Scores{mean->factor == 1 ? sum : b.mul(sum, mean->factor),
                    b.convert(b.reshape(mean->count, {}), elementTypeOf(value))};
    }
    Value rows = b.splat({}, elementTypeOf(value), graph.getRows());
    return Scores{b.mul(b.reshape(value, {}), rows), rows};
  }

  LogicalResult checkRows(OutputOp output) {
    ArrayRef<int64_t> shape = shapeOf(output.getValue());
    if (!shape.empty() && shape.front() == static_cast<int64_t>(graph.getRows()))
      return success();
    return emitError(loss.getLoc())
           << "output \"" << output.getName() << "\" has shape " << formatShape(shape) << " for "
           << graph.getRows() << " rows; its first axis must be the batch";
  }

  FailureOr<Value> findLabels(OutputOp output, ArrayRef<int64_t> shape) {
    if (failed(checkRows(output)))
      return failure();
    InputOp labels = graph.findInput(loss.getLabels());
    if (!labels)
      return emitError(loss.getLoc(), "the loss needs an input \"labels\"");
    auto wide = [](ArrayRef<int64_t> sizes) {
      return llvm::filter_to_vector(sizes, [](int64_t size) { return size != 1; });
    };
    if (wide(shapeOf(labels)) != wide(shape))
      return emitError(loss.getLoc())
             << "labels have shape " << formatShape(shapeOf(labels)) << ", but output \""
             << output.getName() << "\" needs " << formatShape(shape);
    return b.reshape(labels, shape);
  }

  /// Each position takes the next one's label, and the last has none.
  Value shift(Value labels) {
    Shape last(shapeOf(labels));
    int64_t length = std::exchange(last.back(), 1);
    Value ignored = b.splat(last, elementTypeOf(labels), kIgnoredLabel);
    return length == 1 ? ignored : b.concat({b.sliceAxis(labels, -1, 1, length - 1), ignored}, -1);
  }

  /// The sum of `values` over the rows that are not fillers.
  Value total(Value values, ArrayRef<int64_t> shape = {}) {
    Shape perRow(rankOf(values), 1);
    perRow[0] = shapeOf(values)[0];
    Value weights = b.convert(getBatchInput(graph, kRowWeightsInput), elementTypeOf(values));
    return b.sumTo(b.mul(values, b.reshape(weights, perRow)), shape);
  }

  GraphOp graph;
  LossOp loss;
  OpBuilder ops;
  Builder b;
};

struct AttachLoss : impl::AttachLossPassBase<AttachLoss> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    auto loss = findOp<LossOp>(module);
    if (!loss) {
      emitError(module.getLoc(), "the module names no loss");
      return signalPassFailure();
    }
    SymbolTable symbols(module);
    for (GraphOp forward : graphsOf(module, GraphMode::Forward)) {
      for (GraphMode mode : {GraphMode::Train, GraphMode::Eval}) {
        // The survey at the start is made from the evaluation's graphs.
        if (mode == GraphMode::Eval && loss.getTrainOnly() && forward.getOps<AtStartOp>().empty())
          continue;
        GraphOp graph = forward.clone();
        graph.setMode(mode);
        graph.setSymName((forward.getName() + "." + stringifyEnum(mode)).str());
        symbols.insert(graph);
        removeOtherModesChecks(graph);
        if (mode == GraphMode::Eval || !loss.getDropout())
          removeDropout(graph);
        if (failed(LossBuilder(graph, loss).attach(symbols)))
          return signalPassFailure();
        eraseDeadOps(*graph.getBody());
      }
      symbols.erase(forward);
    }
  }
};

} // namespace
} // namespace neb
