//   %y = add(matmul %x, %w; matmul %l, %b)     %y = add(matmul %l, %b; matmul %x, %w)
//   %z = silu %y                           =>  %r = convert %y to bf16
//                                              %z = silu (convert %r to f32)
//
// The backend then lets the products write %r, and the kernel of `silu` read it.
#include "passes/precision/RoundResults.h"

#include "ir/Attention.h"
#include "ir/Widening.h"
#include "passes/Passes.h"
#include "passes/precision/JoinAdapters.h"
#include "passes/precision/Storage.h"

#include <llvm/ADT/MapVector.h>

using namespace mlir;

namespace neb {
namespace {

/// A narrower result, such as a classifier's scores, costs nothing in f32.
constexpr int64_t kLeastWidth = 32;

struct Sum {
  SmallVector<MatmulOp> terms;
  SmallVector<BinaryOp> additions; ///< The last gives the sum.
};

/// Each term but the first reads the sum so far. A deep product hides that behind its arithmetic,
/// and one of LoRA's rank does not.
void putShallowTermsFirst(Sum &sum) {
  std::ranges::stable_sort(sum.terms, {}, [](MatmulOp term) { return sizeOf(term.getLhs()); });
  Value total = sum.terms.front();
  for (auto [addition, term] : llvm::zip_equal(sum.additions, llvm::drop_begin(sum.terms))) {
    if (addition != sum.additions.back())
      addition->moveBefore(sum.additions.back());
    setPlace(addition, placeOf(sum.additions.back().getOperation()));
    addition->setOperands({total, term});
    total = addition;
  }
}

/// A mask's lowest float would leave a row that it hides whole with a log-sum-exp of no digits.
template <typename Op>
void boundBias(Op op) {
  PlacingBuilder ops(op.getContext());
  ops.setInsertionPoint(op);
  ops.place = placeOf(op.getOperation());
  Builder b(ops, op.getLoc());
  if (Value bias = op.getBias())
    op.getBiasMutable().assign(
        b.broadcast(b.max(bias.getDefiningOp()->getOperand(0), kLowestRoundedBias), shapeOf(bias)));
}

/// Gives `value` the type bf16, and puts it in the place of its roundings.
void writeRounded(Value value) {
  value.setType(typeOf(value).clone(BFloat16Type::get(value.getContext())));
  for (Operation *user : llvm::to_vector(value.getUsers()))
    if (isView(user)) {
      writeRounded(user->getResult(0));
    } else if (isRounding(user)) {
      user->getResult(0).replaceAllUsesWith(value);
    } else if (auto transfer = dyn_cast<TransferOp>(user)) {
      PlacingBuilder ops(value.getContext());
      ops.setInsertionPoint(transfer);
      ops.place = placeOf(value);
      transfer->setOperand(0, Builder(ops, value.getLoc()).convert(value, ops.getF32Type()));
    }
}

} // namespace

void repeatActivations(ArrayRef<Operation *> ops) {
  for (Operation *op : ops)
    for (OpOperand &operand : op->getOpOperands())
      if (Operation *source = operand.get().getDefiningOp();
          isa<GeluOp, SiluOp>(source) && isa<BinaryOp>(op) &&
          placeOf(op).phase != placeOf(source).phase) {
        Operation *copy = OpBuilder(op).clone(*source);
        setPlace(copy, placeOf(op));
        operand.set(copy->getResult(0));
      }
}

SmallVector<Value> arrangeProductSums(ArrayRef<Operation *> ops, const Roundings &roundings) {
  llvm::MapVector<Value, Sum> sums;
  for (Operation *op : ops) {
    if (auto product = dyn_cast<MatmulOp>(op)) {
      if (roundings.isRoundable(product) && isVariable(product.getRhs()) &&
          shapeOf(product).back() >= kLeastWidth)
        sums[product].terms = {product};
      continue;
    }
    auto addition = dyn_cast<BinaryOp>(op);
    auto isTerm = [&](Value value) { return value.hasOneUse() && sums.contains(value); };
    if (!addition || addition.getKind() != BinaryKind::Add ||
        !llvm::all_of(op->getOperands(), isTerm) ||
        sums[addition.getLhs()].terms.size() + sums[addition.getRhs()].terms.size() >
            kMostRoundedTerms)
      continue;
    Sum sum;
    for (Value operand : op->getOperands()) {
      Sum part = std::exchange(sums[operand], {});
      sum.terms.append(part.terms);
      sum.additions.append(part.additions);
    }
    sum.additions.push_back(addition);
    sums[addition] = std::move(sum);
  }
  sums.remove_if([](const auto &entry) { return entry.second.terms.empty(); });
  for (Sum &sum : llvm::make_second_range(sums))
    putShallowTermsFirst(sum);
  return llvm::to_vector(sums.keys());
}

void roundResults(ArrayRef<Operation *> ops, ArrayRef<Value> productSums, Roundings &roundings) {
  joinFirstFactors(ops);
  for (Value sum : productSums) {
    joinShallowTerms(sum);
    roundings.keepOnlyRounded(sum);
  }
  SmallVector<Value> ofAttention;
  for (Operation *op : ops) {
    // The gradient along the residual path, which each layer's products take rounded anyway.
    if (auto sum = dyn_cast<BinaryOp>(op); sum && sum.getKind() == BinaryKind::Add &&
                                           placeOf(op).phase != Phase::Forward &&
                                           roundings.hasRounding(sum))
      roundings.keepOnlyRounded(sum);
    if (!isa<AttentionOp, AttentionGradOp>(op) || !elementTypeOf(op->getOperand(0)).isBF16())
      continue;
    if (auto forward = dyn_cast<AttentionOp>(op); forward && hasCommonForm(forward)) {
      boundBias(forward);
      ofAttention.push_back(forward.getResult());
    } else if (auto gradient = dyn_cast<AttentionGradOp>(op); gradient && hasCommonForm(gradient)) {
      boundBias(gradient);
      llvm::append_range(ofAttention,
                         gradient->getResults().take_front(gradient.getOutput() ? 3 : 0));
    }
  }
  for (Value result : ofAttention)
    roundings.keepOnlyRounded(result);
  llvm::for_each(ofAttention, writeRounded);
}

} // namespace neb
