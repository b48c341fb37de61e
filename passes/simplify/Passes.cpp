#include "passes/simplify/Passes.h"

#include "passes/simplify/Rules.h"

#include <mlir/IR/Dominance.h>
#include <mlir/Transforms/CSE.h>

using namespace mlir;

namespace neb {

#define GEN_PASS_DEF_SIMPLIFYPASS
#define GEN_PASS_DEF_RAISEPASS
#include "passes/simplify/Passes.h.inc"

namespace {

using namespace simplify;

bool mergeEqualOps(GraphOp graph) {
  IRRewriter rewriter(graph.getContext());
  DominanceInfo dominance;
  bool changed = false;
  eliminateCommonSubExpressions(rewriter, dominance, graph, &changed);
  return changed;
}

void simplifyGraph(GraphOp graph) {
  RuleSet rules;
  addFoldingRules(rules);
  addArithmeticRules(rules);
  addMovementRules(rules);
  // Merging first spares the rules the copies that each layer makes of a mask.
  mergeEqualOps(graph);
  do
    rules.applyTo(graph);
  while (mergeEqualOps(graph));
}

/// Later graphs hold placement attributes and stages, which the rules know nothing of.
SmallVector<GraphOp> forwardGraphs(ModuleOp module) {
  return llvm::filter_to_vector(module.getOps<GraphOp>(), [](GraphOp graph) {
    return graph.getMode() == GraphMode::Forward;
  });
}

void eraseUnusedVariables(ModuleOp module) {
  llvm::DenseSet<StringAttr> used;
  module.walk([&](Operation *op) {
    if (FlatSymbolRefAttr variable = accessedVariable(op))
      used.insert(variable.getAttr());
  });
  for (VariableOp variable : llvm::make_early_inc_range(module.getOps<VariableOp>()))
    if (!used.contains(variable.getSymNameAttr()))
      variable.erase();
}

struct SimplifyPass : impl::SimplifyPassBase<SimplifyPass> {
  void runOnOperation() override {
    llvm::for_each(forwardGraphs(getOperation()), simplifyGraph);
    eraseUnusedVariables(getOperation());
  }
};

struct RaisePass : impl::RaisePassBase<RaisePass> {
  void runOnOperation() override {
    RuleSet rules;
    addActivationRules(rules);
    addNormalizationRules(rules);
    addAttentionRules(rules);
    addRotaryRules(rules);
    addRoutingRules(rules);
    for (GraphOp graph : forwardGraphs(getOperation())) {
      // What one rule raises may show to the next only once it is simplified.
      while (rules.applyTo(graph) || shareHeads(graph))
        simplifyGraph(graph);
      if (findBandedAttention(graph))
        simplifyGraph(graph);
    }
  }
};

} // namespace
} // namespace neb
