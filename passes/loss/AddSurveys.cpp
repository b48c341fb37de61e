//   graph train { %all = whole_batch %x }  =>  graph survey { accumulate scatter(%x) to @found }
//                                              graph tally { write @found to @table }
//                                              graph train { %all = read @table }
#include "ir/Surveys.h"
#include "passes/Passes.h"
#include "passes/Placement.h"
#include "passes/Stages.h"
#include "support/FlowControl.h"

#include <llvm/ADT/MapVector.h>

using namespace mlir;

namespace neb {

#define GEN_PASS_DEF_ADDSURVEYSPASS
#include "passes/Passes.h.inc"

namespace {

Value scatterRows(Builder &b, Value rows, Value indices, int64_t first, int64_t size) {
  Shape shape(shapeOf(rows));
  shape[0] = size;
  return b.scatter(ScatterKind::Add, b.splat(shape, elementTypeOf(rows), 0),
                   b.add(b.max(indices, 0), static_cast<double>(first)),
                   buildWithoutFillers(b, rows, indices), 0);
}

/// Calls `visit` for each op of a kind, with a builder that stands in its place.
template <typename Op>
void forEachInPlace(GraphOp graph, function_ref<void(Op, Builder &)> visit) {
  PlacingBuilder ops(graph.getContext());
  for (Op op : llvm::to_vector(graph.getOps<Op>())) {
    ops.setInsertionPoint(op);
    ops.place = placeOf(op.getOperation());
    Builder b(ops, op.getLoc());
    visit(op, b);
  }
}

/// One survey, for the ops of one kind.
template <typename Op>
class Survey {
public:
  /// A table has `size` rows, of which this data set's start at `first`.
  Survey(RowsOp rows, const Route &route, SurveyKind kind, int64_t size, int64_t first = 0)
      : rows(rows), symbols(rows->getParentOp()), route(route), kind(kind), size(size),
        first(first) {}

  void add(ArrayRef<GraphOp> graphs) {
    for (GraphOp graph : graphs)
      if (!graph.getOps<Op>().empty())
        addSurvey(graph);
    if (!tables.empty())
      addTally();
  }

  Value read(Builder &b, Op op) { return b.read(tableOf(op).kept); }

private:
  static constexpr bool kIsSaved = std::is_same_v<Op, AtStartOp>;

  struct Table {
    VariableOp found, kept;
  };

  /// What depends on no weight is computed in each segment that needs it, and so surveyed there.
  Table &tableOf(Op op) {
    int64_t segment = placeOf(op.getOperation()).segment, number = op.getTableAttr().getInt();
    Table &table = tables[{number, segment}];
    if (table.kept)
      return table;
    Shape shape(shapeOf(op));
    shape[0] = size;
    auto declare = [&](VariableKind variableKind, const Twine &name) {
      OpBuilder ops(op.getContext());
      auto variable =
          VariableOp::create(ops, op.getLoc(), variableKind, name.str(), typeOf(op).clone(shape),
                             FlatSymbolRefAttr::get(DeviceOp(route[segment])), nullptr);
      symbols.insert(variable, Block::iterator(rows));
      return variable;
    };
    // A saved table must open under another plan, and never with other data.
    std::string name = fmt::format("neb.{}.{}.{}", stringifyEnum(kind).str(), number,
                                   kIsSaved ? rows.getDigest().str() : std::to_string(segment));
    table = {declare(VariableKind::Accumulator, name + ".found"),
             declare(kIsSaved ? VariableKind::State : VariableKind::Table, name)};
    return table;
  }

  GraphOp insert(GraphOp graph, GraphMode mode, const Twine &name) {
    graph.setMode(mode);
    graph.setSurvey(kind);
    graph.setName((name + "." + stringifyEnum(kind)).str());
    symbols.insert(graph);
    return graph;
  }

  void addSurvey(GraphOp original) {
    GraphOp graph = insert(original.clone(), GraphMode::Survey, original.getName() + ".survey");
    for (Operation &op : llvm::make_early_inc_range(*graph.getBody()))
      if (isa<OutputOp, AccumulateOp>(op))
        op.erase();
    // A backward pass that computes its activations again has further copies of an op.
    DenseSet<Operation *> noted;
    forEachInPlace<Op>(graph, [&](Op op, Builder &b) {
      if (VariableOp found = tableOf(op).found; noted.insert(found).second)
        b.create<AccumulateOp>(scatterRows(b, op.getInput(), op->getOperand(1), first, size),
                               found.getName());
    });
    eraseDeadOps(*graph.getBody());
    for (Operation &op : *graph.getBody())
      setPlace(&op, {placeOf(&op).segment});
  }

  void addTally() {
    OpBuilder ops(rows.getContext());
    GraphOp graph = insert(GraphOp::create(ops, rows.getLoc(), GraphMode::Tally, ""),
                           GraphMode::Tally, "tally");
    llvm::MapVector<StringRef, SmallVector<Table>> byDevice;
    for (Table &table : llvm::make_second_range(tables))
      byDevice[*table.kept.getDevice()].push_back(table);
    ops.setInsertionPointToEnd(graph.getBody());
    Builder b(ops, graph.getLoc());
    for (auto &[device, own] : byDevice)
      buildStage(b, Phase::Norm, "tally." + device, device, {}, [&](ValueRange) {
        for (auto [found, kept] : own) {
          Value news = b.read(found);
          b.create<WriteOp>(kIsSaved ? b.add(b.read(kept), news) : news, kept.getName());
          b.create<WriteOp>(b.splatLike(news, 0), found.getName());
        }
        return Values();
      });
  }

  RowsOp rows;
  SymbolTable symbols;
  const Route &route;
  SurveyKind kind;
  int64_t size, first;
  std::map<std::pair<int64_t, int64_t>, Table> tables;
};

/// Whether `graphs` take each batch of a split as one micro-batch.
bool takeBatchesWhole(ArrayRef<GraphOp> graphs, RowsOp rows, int64_t splitRows) {
  return llvm::any_of(graphs, [&](GraphOp graph) {
    return static_cast<int64_t>(graph.getRows()) >= std::min(rows.getBatch(), splitRows);
  });
}

void replaceByOwnRows(ArrayRef<GraphOp> graphs, RowsOp rows) {
  for (GraphOp graph : graphs)
    forEachInPlace<WholeBatchOp>(graph, [&](WholeBatchOp op, Builder &b) {
      Value places =
          b.binary(BinaryKind::Rem, op.getPlaces(), static_cast<double>(rows.getBatch()));
      places = b.select(b.compare(Predicate::Ge, op.getPlaces(), 0), places, -1);
      op.replaceAllUsesWith(scatterRows(b, op.getInput(), places, op.getFirst(), shapeOf(op)[0]));
    });
}

void surveySteps(ArrayRef<GraphOp> graphs, RowsOp rows, const Route &route) {
  if (rows.getWhole() == rows.getBatch() && takeBatchesWhole(graphs, rows, rows.getTrain()))
    return replaceByOwnRows(graphs, rows);
  Survey<WholeBatchOp> survey(rows, route, SurveyKind::Step, rows.getWhole(), rows.getFirst());
  survey.add(graphs);
  for (GraphOp graph : graphs)
    forEachInPlace<WholeBatchOp>(
        graph, [&](WholeBatchOp op, Builder &b) { op.replaceAllUsesWith(survey.read(b, op)); });
}

/// A round has several batches, and each data-parallel cloud evaluates on batches of its own.
void surveyEvaluations(ArrayRef<GraphOp> graphs, RowsOp rows, const Route &route) {
  if (takeBatchesWhole(graphs, rows, rows.getEval()))
    return replaceByOwnRows(graphs, rows);
  int64_t batch = rows.getBatch();
  int64_t batches = std::min<int64_t>(kBatchesPerRound, llvm::divideCeil(rows.getEval(), batch));
  Survey<WholeBatchOp> survey(rows, route, SurveyKind::Evaluation, batches * batch);
  survey.add(graphs);
  for (GraphOp graph : graphs)
    forEachInPlace<WholeBatchOp>(graph, [&](WholeBatchOp op, Builder &b) {
      Shape shape(shapeOf(op)), starts(shape.size(), 0);
      shape[0] = batch;
      Value byBatch = b.reshape(survey.read(b, op), {batches, ShapedType::getNumElements(shape)});
      Value own = b.div(b.sliceAxis(op.getPlaces(), 0, 0, 1), static_cast<double>(batch));
      op.replaceAllUsesWith(
          b.pad(b.reshape(b.gather(byBatch, own, 0), shape), starts, shapeOf(op)));
    });
}

/// `exact` are the graphs without dropout and codecs, and `readers` those that take the split.
void surveyStart(ArrayRef<GraphOp> exact, ArrayRef<GraphOp> readers, RowsOp rows,
                 const Route &route, SurveyKind kind) {
  int64_t size = kind == SurveyKind::TrainAtStart ? rows.getTrain() : rows.getEval();
  Survey<AtStartOp> survey(rows, route, kind, size);
  survey.add(exact);
  for (GraphOp graph : readers)
    forEachInPlace<AtStartOp>(graph, [&](AtStartOp op, Builder &b) {
      op.replaceAllUsesWith(b.gather(survey.read(b, op), op.getNumbers(), 0));
    });
}

struct AddSurveys : impl::AddSurveysPassBase<AddSurveys> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    SmallVector<GraphOp> train = graphsOf(module, GraphMode::Train);
    SmallVector<GraphOp> eval = graphsOf(module, GraphMode::Eval);
    if (llvm::none_of(train, looksBeyondRows))
      return markAllAnalysesPreserved();
    auto rows = findOp<RowsOp>(module);
    if (!rows) {
      emitError(module.getLoc(), "a loss that looks at the whole batch or at the starting weights "
                                 "is only for a job of one model");
      return signalPassFailure();
    }
    FailureOr<Route> route = readRoute(module);
    if (failed(route))
      return signalPassFailure();

    surveyStart(eval, train, rows, *route, SurveyKind::TrainAtStart);
    if (rows.getEval() == 0)
      for (GraphOp graph : std::exchange(eval, {}))
        graph.erase();
    surveyStart(eval, eval, rows, *route, SurveyKind::EvalAtStart);
    surveySteps(train, rows, *route);
    surveyEvaluations(eval, rows, *route);
    for (GraphOp graph : module.getOps<GraphOp>()) {
      eraseDeadOps(*graph.getBody());
      if (looksBeyondRows(graph)) {
        emitError(graph.getLoc(), "what WholeBatch or AtStart takes may not follow from either");
        return signalPassFailure();
      }
    }
  }
};

} // namespace
} // namespace neb
