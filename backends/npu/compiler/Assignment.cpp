#include "backends/npu/compiler/Assignment.h"

#include "ir/Decompose.h"
#include "ir/DefineCodecs.h"

#include <mlir/IR/Dominance.h>
#include <mlir/Transforms/CSE.h>

using namespace mlir;

namespace neb::npu {
namespace {

bool isView(Operation *op) { return isa<ReshapeOp, TransposeOp, BroadcastOp, SliceOp>(op); }

bool isCodec(Operation *op) {
  return op->hasAttr(kCodecAttr) ||
         isa<NarrowOp, RotateOp, QuantizeOp, DequantizeOp, UnpackOp, TopKOp, SpreadOp>(op);
}

/// Dropout and attention are taken apart, since their masks are integer work and the rest is not.
bool staysWhole(Operation *op) {
  return isCodec(op) ||
         isa<SoftmaxOp, LayerNormOp, GeluOp, SiluOp, CrossEntropyOp, ArgmaxOp, RoutedMatmulOp,
             RoutedOuterOp, MatrixScanOp, GatedDeltaOp, GatedDeltaGradOp>(op);
}

/// What keeps `op` off the NPU wherever it stands.
HostWork findOwnWork(Operation *op) {
  if (isa<WriteOp, AccumulateOp>(op))
    return HostWork::Sums;
  if (isa<SvdOp>(op))
    return HostWork::Svd;
  if (isa<RoutedMatmulOp, RoutedOuterOp>(op))
    return HostWork::Experts;
  if (isa<MatrixScanOp, GatedDeltaOp, GatedDeltaGradOp>(op))
    return HostWork::LinearAttention;
  if (isCodec(op))
    return HostWork::Codec;
  if (isa<GatherOp, ScatterOp>(op))
    return HostWork::Lookup;
  // A loss sums thousands of terms, and its gradient starts as a difference of near neighbours.
  if (isa<CrossEntropyOp>(op) || isSeed(op) || rankOf(op->getResult(0)) == 0)
    return HostWork::Loss;
  for (Value value : llvm::concat<Value>(op->getOperands(), op->getResults())) {
    Type element = elementTypeOf(value);
    if (sizeOf(value) == 0)
      return HostWork::Leftover;
    if (!element.isF32() && !element.isInteger(1))
      return element.isFloat() ? HostWork::Inexact : HostWork::Integers;
  }
  // ONNX lacks the first two, and OpenVINO rounds the third.
  auto unary = dyn_cast<UnaryOp>(op);
  auto binary = dyn_cast<BinaryOp>(op);
  if ((unary && (unary.getKind() == UnaryKind::Expm1 || unary.getKind() == UnaryKind::Log1p)) ||
      (binary && binary.getKind() == BinaryKind::Rem))
    return HostWork::Inexact;
  return HostWork::None;
}

} // namespace

StringRef describe(HostWork work) {
  switch (work) {
  case HostWork::None:
    break;
  case HostWork::Update:
    return "master weights and optimizer";
  case HostWork::Sums:
    return "sums over micro-batches";
  case HostWork::Lookup:
    return "lookups and their gradients";
  case HostWork::Integers:
    return "integers, masks and positions";
  case HostWork::Codec:
    return "codecs";
  case HostWork::Svd:
    return "SVD";
  case HostWork::Experts:
    return "experts";
  case HostWork::LinearAttention:
    return "linear attention";
  case HostWork::Loss:
    return "the loss and other scalars";
  case HostWork::Inexact:
    return "arithmetic that the NPU lacks";
  case HostWork::Leftover:
    return "work after a stage's last product";
  }
  return "";
}

Assignment::Assignment(StageOp stage) : copy(stage.clone()) {
  bool isUpdate = stage.getPhase() == Phase::Norm || stage.getPhase() == Phase::Update;
  if (!isUpdate) {
    decomposeAll(*copy, staysWhole);
    // Attention's gradient would draw its dropout mask twice.
    IRRewriter rewriter(stage.getContext());
    DominanceInfo dominance;
    eliminateCommonSubExpressions(rewriter, dominance, *copy);
    for (Operation &op : llvm::make_early_inc_range(llvm::reverse(body())))
      if (isOpTriviallyDead(&op))
        op.erase();
  }
  found.emplace(body(), findGradientOperands(stage));
  findRepeated();
  if (isUpdate) {
    for (Operation &op : body().without_terminator())
      works[&op] = HostWork::Update;
  } else {
    findHostWork(stage);
    findLoss();
  }
  takeTurns();
}

void Assignment::findRepeated() {
  for (Operation &op : body())
    if (isa<ReadOp, BroadcastOp>(op) || (isa<ConstantOp>(op) && !isSeed(&op)) ||
        (isView(&op) &&
         (isa<BlockArgument>(op.getOperand(0)) || isRepeated(op.getOperand(0).getDefiningOp()))))
      repeated.insert(&op);
}

Operation *Assignment::sourceOf(Value value) const {
  Operation *op = value.getDefiningOp();
  if (!op || !isRepeated(op))
    return op;
  return isView(op) ? sourceOf(op->getOperand(0)) : nullptr;
}

void Assignment::findHostWork(StageOp original) {
  // What follows from integers and tables alone, such as a mask's bias or rotary angles, needs
  // more range and digits than fp16 has.
  DenseSet<Value> tabular;
  for (BlockArgument argument : body().getArguments())
    if (!isFloat(argument))
      tabular.insert(argument);
  SymbolTable symbols(original->getParentOfType<ModuleOp>());

  for (Operation &op : body().without_terminator()) {
    auto read = dyn_cast<ReadOp>(op);
    bool isTabular =
        read ? symbols.lookup<VariableOp>(read.getVariable()).getKind() == VariableKind::Buffer
             : llvm::all_of(op.getOperands(), [&](Value each) { return tabular.contains(each); });
    if (isTabular && !isSeed(&op))
      tabular.insert_range(op.getResults());
    if (isRepeated(&op))
      continue;
    HostWork work = isView(&op) ? workOf(op.getOperand(0).getDefiningOp()) : HostWork::None;
    if (work == HostWork::None)
      work = findOwnWork(&op);
    if (work == HostWork::None && isTabular)
      work = HostWork::Integers;
    if (work == HostWork::None && !found->isLinear(&op))
      work = HostWork::Inexact;
    works[&op] = work;
  }
}

/// The loss reaches to the nearest matrix products: on from where it starts, and back over what
/// only it uses.
void Assignment::findLoss() {
  auto mayJoin = [&](Operation &op) {
    return !isRepeated(&op) && workOf(&op) == HostWork::None && !isa<MatmulOp>(op);
  };
  DenseSet<Value> following;
  for (Operation &op : body().without_terminator()) {
    bool follows = !isa<MatmulOp>(op) && llvm::any_of(op.getOperands(), [&](Value operand) {
      return following.contains(operand);
    });
    if (follows || isSeed(&op) || isa<CrossEntropyOp>(op))
      following.insert_range(op.getResults());
    if (follows && mayJoin(op))
      works[&op] = HostWork::Loss;
  }
  for (Operation &op : llvm::reverse(body().without_terminator())) {
    auto users =
        llvm::make_filter_range(op.getUsers(), [](Operation *user) { return !isa<YieldOp>(user); });
    if (mayJoin(op) && !users.empty() &&
        llvm::all_of(users, [&](Operation *user) { return workOf(user) == HostWork::Loss; }))
      works[&op] = HostWork::Loss;
  }
}

void Assignment::takeTurns() {
  DenseSet<Operation *> leadToProduct;
  for (Operation &op : llvm::reverse(body()))
    if ((isa<MatmulOp>(op) && workOf(&op) == HostWork::None) ||
        llvm::any_of(op.getUsers(), [&](Operation *user) { return leadToProduct.contains(user); }))
      leadToProduct.insert(&op);

  for (Operation &op : body().without_terminator()) {
    if (isRepeated(&op))
      continue;
    int turn = 0;
    for (Value operand : op.getOperands())
      if (Operation *source = sourceOf(operand))
        turn = std::max(turn, turnOf(source));
    // Only a matrix product is worth a further graph.
    if (turn > 1 && turn % 2 == 0 && workOf(&op) == HostWork::None && !leadToProduct.contains(&op))
      works[&op] = HostWork::Leftover;
    bool isHosts = workOf(&op) != HostWork::None;
    turns[&op] = turn += (turn % 2 == 0) != isHosts;
    last = std::max(last, turn + turn % 2);
  }

  // What no graph waits for goes last, where the host can fuse it with the stores.
  DenseSet<Operation *> awaited;
  for (Operation &op : llvm::reverse(body().without_terminator())) {
    if ((!isRepeated(&op) && turnOf(&op) % 2 == 1) ||
        llvm::any_of(op.getUsers(), [&](Operation *user) { return awaited.contains(user); }))
      awaited.insert(&op);
    else if (!isRepeated(&op))
      turns[&op] = last;
  }
}

} // namespace neb::npu
