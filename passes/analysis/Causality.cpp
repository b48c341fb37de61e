#include "passes/analysis/Causality.h"

#include "ir/semantics/Evaluate.h"
#include "passes/Placement.h"

using namespace mlir;

namespace neb {
namespace {

/// Computes attention's bias for rows without padding. Products, weights and buffers count as
/// zeros, which at worst makes attention look causal that is not.
class BiasProbe {
public:
  const Tensor &get(Value value) {
    Operation *op = value.getDefiningOp();
    if (isa<TransferOp>(op))
      return get(op->getOperand(0));
    if (!known.contains(op))
      known.emplace(op, compute(op));
    return known.at(op)[cast<OpResult>(value).getResultNumber()];
  }

private:
  Tensors compute(Operation *op) {
    if (isTensorOp(op) && !isa<MatmulOp>(op)) {
      auto operands =
          llvm::map_to_vector(op->getOperands(), [&](Value each) { return &get(each); });
      if (Result<Tensors> results = evaluate(op, operands))
        return std::move(*results);
    }
    Tensors results(op->result_type_begin(), op->result_type_end());
    if (isa<InputOp>(op)) {
      llvm::fill(results[0].reals, 1);
      llvm::fill(results[0].integers, 1);
    }
    return results;
  }

  std::map<Operation *, Tensors> known;
};

/// Whether the first query is barred from the second key.
bool barsSecondKey(Value scores, BiasProbe &probe) {
  constexpr double kBarred = -1e3;
  return shapeOf(scores).back() > 1 && probe.get(scores).reals[1] < kBarred;
}

bool isCausal(AttentionOp attention, BiasProbe &probe) {
  if (attention.getCausal())
    return true;
  if (!attention.getBias() || shapeOf(attention.getKey())[2] < 2)
    return false;
  Value bias = attention.getBias();
  if (auto broadcast = bias.getDefiningOp<BroadcastOp>())
    bias = broadcast.getInput();
  return barsSecondKey(bias, probe);
}

/// Attention that was not raised shows as a softmax over a square of positions.
bool isCausal(SoftmaxOp softmax, BiasProbe &probe) {
  ArrayRef<int64_t> shape = shapeOf(softmax);
  return shape.size() > 2 && shape.back() == shape.end()[-2] &&
         barsSecondKey(softmax.getInput(), probe);
}

} // namespace

DenseSet<Value> findCausalValues(GraphOp graph) {
  auto forward = llvm::make_filter_range(
      *graph.getBody(), [](Operation &op) { return placeOf(&op).phase == Phase::Forward; });
  BiasProbe probe;
  DenseSet<Value> after, before;
  for (Operation &op : forward) {
    auto attention = dyn_cast<AttentionOp>(op);
    auto softmax = dyn_cast<SoftmaxOp>(op);
    bool causal = attention ? isCausal(attention, probe) : softmax && isCausal(softmax, probe);
    if (causal)
      before.insert(op.getOperand(0));
    if (causal || llvm::any_of(op.getOperands(), [&](Value each) { return after.contains(each); }))
      after.insert_range(op.getResults());
  }
  for (Operation &op : llvm::reverse(forward)) {
    if (llvm::none_of(op.getResults(), [&](Value each) { return before.contains(each); }))
      continue;
    before.insert_range(isa<AttentionOp>(op) ? op.getOperands().take_front() : op.getOperands());
  }
  after.insert_range(before);
  return after;
}

} // namespace neb
