#include "ir/Builder.h"
#include "passes/Passes.h"
#include "passes/rewrite/Layers.h"

using namespace mlir;

namespace neb {

#define GEN_PASS_DEF_LOWRANKSPLITPASS
#include "passes/Passes.h.inc"

namespace {

/// The weight of each product that is a linear layer.
using Weights = DenseMap<Operation *, VariableOp>;

/// `residual + second(activation(first(input)))`, where a gated block has two `first`s.
struct FeedForward {
  SmallVector<MatmulOp, 2> first;
  BinaryOp sum;
  Value branch, residual;
};

Value withoutReshapes(Value value) {
  while (auto reshape = value.getDefiningOp<ReshapeOp>())
    value = reshape.getInput();
  return value;
}

/// The linear layers of whose results `value` is an elementwise function. None, if it depends on
/// any other activation.
SmallVector<MatmulOp, 2> findLayersBefore(Value value, const Weights &weights) {
  SmallVector<MatmulOp, 2> layers;
  llvm::SetVector<Operation *> reached;
  reached.insert(value.getDefiningOp());
  for (size_t next = 0; next < reached.size(); ++next) {
    Operation *op = reached[next];
    if (weights.contains(op))
      layers.push_back(cast<MatmulOp>(op));
    else if (isa<DropoutOp>(op))
      reached.insert(op->getOperand(0).getDefiningOp());
    else if (isa<UnaryOp, BinaryOp, CompareOp, SelectOp, GeluOp, SiluOp, ReshapeOp, BroadcastOp,
                 SliceOp, ConstantOp, ReadOp>(op))
      for (Value operand : op->getOperands())
        reached.insert(operand.getDefiningOp());
    else
      return {};
  }
  return layers;
}

/// The graph's feed-forward blocks, in order.
SmallVector<FeedForward> findBlocks(GraphOp graph, const Weights &weights) {
  SmallVector<FeedForward> blocks;
  DenseSet<Operation *> taken;
  auto isActivation = [](Value value) { return !value.getDefiningOp<BroadcastOp>(); };
  for (BinaryOp sum : graph.getOps<BinaryOp>()) {
    if (sum.getKind() != BinaryKind::Add || !llvm::all_of(sum.getOperands(), isActivation))
      continue;
    for (unsigned side : {0, 1}) {
      Value branch = sum.getOperand(side);
      auto second = findLayersBefore(branch, weights);
      if (second.size() != 1)
        continue;
      auto first = findLayersBefore(second.front().getLhs(), weights);
      if (!first.empty() && taken.insert(second.front()).second)
        blocks.push_back({first, sum, branch, sum.getOperand(1 - side)});
    }
  }
  return blocks;
}

FailureOr<FeedForward> chooseBlock(GraphOp graph, const Weights &weights, LowRankSplitOp request) {
  SmallVector<FeedForward> blocks = findBlocks(graph, weights);
  auto refuse = [&] { return emitError(request.getLoc()); };
  if (blocks.empty())
    return refuse() << "low_rank_split needs a transformer's feed-forward block, two linear layers "
                       "with a residual round them, and the model has none";
  if (request.getBlock() > std::ssize(blocks))
    return refuse() << "low_rank_split names block " << request.getBlock()
                    << ", but the model's blocks "
                    << "count from 1 to " << blocks.size();
  FeedForward block = blocks[request.getBlock() - 1];
  if (withoutReshapes(block.first.front().getLhs()) != withoutReshapes(block.residual))
    return refuse()
           << "low_rank_split needs a post-norm model such as BERT, but block "
           << request.getBlock()
           << " is pre-norm: its residual is the stream that carries all that the earlier blocks "
              "computed, and the split would sever it; use a codec such as int4 on the link";
  if (block.first.size() > 1)
    return refuse() << "low_rank_split cannot narrow block " << request.getBlock()
                    << ", which is gated and so has two first layers";
  return block;
}

class Splitter {
public:
  Splitter(VariableOp weight, bool isOutputsFirst, int64_t rank)
      : weight(weight), isOutputsFirst(isOutputsFirst) {
    ArrayRef<int64_t> shape = weight.getTensorType().getShape();
    factors = {declare(FactorRole::SvdLeft, {shape[0], rank}),
               declare(FactorRole::SvdMiddle, {rank, rank}),
               declare(FactorRole::SvdRight, {rank, shape[1]})};
    factors[1].setCutHere(true);
    if (isOutputsFirst)
      std::ranges::reverse(factors);
  }

  void split(FeedForward block) const {
    MatmulOp product = block.first.front();
    OpBuilder ops(product);
    Builder b(ops, product.getLoc());
    Value value = product.getLhs();
    for (VariableOp factor : factors)
      value = b.matmul(value, b.read(factor), false, isOutputsFirst);
    product.replaceAllUsesWith(value);
    for (Operation *dead = product; dead && dead->use_empty();) {
      Operation *source = isa<ReadOp>(dead) ? nullptr : dead->getOperands().back().getDefiningOp();
      std::exchange(dead, source)->erase();
    }
    block.sum.replaceAllUsesWith(block.branch);
    block.sum.erase();
  }

private:
  VariableOp declare(FactorRole role, ArrayRef<int64_t> shape) {
    OpBuilder ops(weight);
    VariableOp variable = declareFactor(ops, weight, role, shape);
    variable.setFresh(true);
    return variable;
  }

  VariableOp weight;
  bool isOutputsFirst;
  /// In the order in which they apply.
  std::array<VariableOp, 3> factors;
};

LogicalResult applySplit(ModuleOp module, LowRankSplitOp request) {
  Layers layers = findLayers(module);
  Weights weights;
  for (const auto &[weight, uses] : layers)
    for (MatmulOp product : uses.products)
      weights[product] = weight;

  SmallVector<FeedForward> blocks;
  for (GraphOp graph : module.getOps<GraphOp>()) {
    FailureOr<FeedForward> block = chooseBlock(graph, weights, request);
    if (failed(block))
      return failure();
    blocks.push_back(*block);
  }
  if (blocks.empty())
    return success();

  VariableOp weight = weights[blocks.front().first.front()];
  const Uses &uses = layers[weight];
  auto isOwn = [&](const FeedForward &block) { return weights[block.first.front()] == weight; };
  if (!uses.isLinear() || uses.products.size() != blocks.size() || !llvm::all_of(blocks, isOwn))
    return emitError(request.getLoc())
           << "low_rank_split cannot narrow block " << request.getBlock() << ", whose weight "
           << weight.getName() << " other parts of the model use too";
  if (int64_t most = llvm::min_element(weight.getTensorType().getShape())[0];
      request.getRank() > most)
    return emitError(request.getLoc()) << "low_rank_split has rank " << request.getRank()
                                       << ", but " << weight.getName() << " has at most " << most;

  Splitter splitter(weight, uses.isOutputsFirst, request.getRank());
  for (const FeedForward &block : blocks)
    splitter.split(block);
  weight.erase();
  return success();
}

struct LowRankSplitPass : impl::LowRankSplitPassBase<LowRankSplitPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    auto request = findOp<LowRankSplitOp>(module);
    if (!request)
      return markAllAnalysesPreserved();
    if (failed(applySplit(module, request)))
      return signalPassFailure();
    request.erase();
  }
};

} // namespace
} // namespace neb
