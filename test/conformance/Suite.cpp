#include "test/conformance/Suite.h"

#include "backends/cpu/Target.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/FileSystem.h>
#include <mlir/Dialect/Func/IR/FuncOps.h>
#include <mlir/Parser/Parser.h>

namespace neb::conformance {

constexpr llvm::StringLiteral kCloud = "cloud";
constexpr llvm::StringLiteral kRandomGroup = "random_";
constexpr int kGraphsPerGroup = 20;

Suite::Suite() : context(mlir::MLIRContext::Threading::DISABLED) {
  context.loadDialect<NebDialect, mlir::func::FuncDialect>();
  module = mlir::parseSourceString<mlir::ModuleOp>(
      "neb.device @cloud data = owner \n neb.graph train @cases { }", &context);
  graph = findOp<GraphOp>(*module);
}

VariableOp Suite::addVariable(VariableKind kind, mlir::Type type) {
  mlir::OpBuilder ops(graph);
  std::string name = fmt::format("variable{}", module->getBody()->getOperations().size());
  return VariableOp::create(ops, graph.getLoc(), kind, name,
                            llvm::cast<mlir::RankedTensorType>(type),
                            mlir::FlatSymbolRefAttr::get(&context, kCloud), nullptr);
}

Case &
Suite::add(llvm::StringRef name, mlir::TypeRange arguments,
           llvm::function_ref<llvm::SmallVector<mlir::Value>(Builder &, mlir::ValueRange)> build) {
  mlir::OpBuilder ops(&context);
  Builder b(ops, graph.getLoc());
  auto *body = new mlir::Block();
  body->addArguments(arguments, llvm::SmallVector<mlir::Location>(arguments.size(), b.loc));
  ops.setInsertionPointToStart(body);
  llvm::SmallVector<mlir::Value> results = build(b, body->getArguments());
  for (mlir::Operation &op : *body)
    for (mlir::Value value : op.getResults())
      if (value.use_empty() && !llvm::is_contained(results, value))
        results.push_back(value);
  b.create<YieldOp>(results);

  ops.setInsertionPointToEnd(graph.getBody());
  llvm::SmallVector<mlir::Value> inputs;
  for (auto [index, type] : llvm::enumerate(arguments))
    inputs.push_back(b.create<InputOp>(type, InputRole::Data,
                                       fmt::format("{}.{}", name.str(), index),
                                       mlir::FlatSymbolRefAttr::get(&context, kCloud)));
  auto stage = b.create<StageOp>(mlir::TypeRange(mlir::ValueRange(results)), Phase::Forward, name,
                                 kCloud, inputs);
  stage.getRegion().push_back(body);
  return cases.emplace_back(Case{stage, std::vector<Draw>(arguments.size())});
}

static Draw readDraw(mlir::func::FuncOp function, unsigned argument) {
  Draw draw = {.special = function.getArgAttr(argument, "draw.special") != nullptr};
  if (auto range = function.getArgAttrOfType<mlir::DenseF64ArrayAttr>(argument, "draw.range"))
    draw.range = {range[0], range[1]};
  return draw;
}

/// Adds the functions of a file; docs/internals/backends.md describes their form.
static void load(Suite &suite, const std::string &file) {
  auto source = mlir::parseSourceFile<mlir::ModuleOp>(
      file, mlir::ParserConfig(&suite.context, /*verifyAfterParse=*/false));
  if (!source)
    llvm::reportFatalUsageError(llvm::Twine("cannot read ") + file);
  for (VariableOp variable : source->getOps<VariableOp>())
    mlir::OpBuilder(suite.graph).clone(*variable);
  for (auto function : source->getOps<mlir::func::FuncOp>()) {
    Case &added = suite.add(function.getName(), function.getArgumentTypes(),
                            [&](Builder &b, mlir::ValueRange arguments) {
                              mlir::IRMapping mapping;
                              mapping.map(function.getArguments(), arguments);
                              llvm::SmallVector<mlir::Value> kept;
                              for (mlir::Operation &op : function.front().without_terminator())
                                if (mlir::Operation *copy = b.ops.clone(op, mapping);
                                    copy->removeAttr("keep"))
                                  llvm::append_range(kept, copy->getResults());
                              return kept;
                            });
    for (mlir::NamedAttribute demand : function->getDiscardableAttrs())
      added.stage->setAttr("case." + demand.getName().str(), demand.getValue());
    if (auto tolerance = function->getAttrOfType<mlir::FloatAttr>("tolerance"))
      added.tolerance = tolerance.getValueAsDouble();
    if (auto tolerance = function->getAttrOfType<mlir::FloatAttr>("fp16_tolerance"))
      added.fp16Tolerance = tolerance.getValueAsDouble();
    for (unsigned argument = 0; argument < function.getNumArguments(); ++argument)
      added.draws[argument] = readDraw(function, argument);
  }
}

void Suite::addGroup(llvm::StringRef name) {
  if (int batch = 0; name.consume_front(kRandomGroup) && llvm::to_integer(name, batch))
    addRandomGraphs(*this, batch * kGraphsPerGroup, kGraphsPerGroup);
  else if (!addSweep(*this, name))
    load(*this, fmt::format("{}/{}.mlir", NEB_CASES_FOLDER, name.str()));
}

std::vector<std::string> groupNames() {
  std::vector<std::string> names;
  for (const auto &entry : std::filesystem::directory_iterator(NEB_CASES_FOLDER))
    names.push_back(entry.path().stem());
  llvm::sort(names);
  llvm::append_range(names, sweepNames());
  const char *wanted = std::getenv("NEBULA_RANDOM_GRAPHS");
  for (int batch = 0; batch * kGraphsPerGroup < (wanted ? std::stoi(wanted) : 120); ++batch)
    names.push_back(kRandomGroup.str() + std::to_string(batch));
  return names;
}

std::vector<DeviceTarget> runnableTargets() {
  std::vector<DeviceTarget> targets;
  for (const cpu::Target &target : cpu::knownTargets())
    if (target.runsHere)
      targets.push_back({"cpu", std::string(target.name)});
  return targets;
}

TemporaryFolder::TemporaryFolder() {
  llvm::SmallString<128> created;
  if (llvm::sys::fs::createUniqueDirectory("nebula-conformance", created))
    llvm::reportFatalUsageError("cannot create a temporary folder");
  path = created.str().str();
}

} // namespace neb::conformance
