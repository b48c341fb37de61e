#include "passes/precision/JoinAdapters.h"

#include "ir/Builder.h"
#include "ir/Widening.h"
#include "passes/Placement.h"

#include <llvm/ADT/MapVector.h>

using namespace mlir;

namespace neb {
namespace {

constexpr int64_t kMostRank = 64;

/// convert(mul(matmul(x, convert(read)), scale))
struct FirstFactor {
  MatmulOp product;
  Operation *rounding;
  FloatAttr scale;
};

std::optional<FirstFactor> matchFirstFactor(Operation *op) {
  auto product = dyn_cast<MatmulOp>(op);
  if (!product || !op->hasOneUse() || product.getTransposeLhs() || rankOf(product.getRhs()) != 2 ||
      shapeOf(product).back() > kMostRank)
    return std::nullopt;
  auto weight = product.getRhs().getDefiningOp<ConvertOp>();
  auto scaling = dyn_cast<BinaryOp>(*op->user_begin());
  SplatElementsAttr scale;
  if (!weight || !weight.getInput().getDefiningOp<ReadOp>() || !scaling ||
      scaling.getKind() != BinaryKind::Mul || !matchPattern(scaling.getRhs(), m_Constant(&scale)))
    return std::nullopt;
  for (Operation *user : scaling->getUsers())
    if (isRounding(user))
      return FirstFactor{product, user, scale.getSplatValue<FloatAttr>()};
  return std::nullopt;
}

void join(ArrayRef<FirstFactor> factors) {
  MatmulOp first = factors.front().product;
  PlacingBuilder ops(first.getContext());
  ops.setInsertionPoint(first);
  ops.place = placeOf(first.getOperation());
  Builder b(ops, first.getLoc());
  auto weights = llvm::map_to_vector(factors, [&](FirstFactor factor) {
    Operation *read = factor.product.getRhs().getDefiningOp()->getOperand(0).getDefiningOp();
    Operation *copy = ops.clone(*read);
    setPlace(copy, ops.place);
    return b.convert(copy->getResult(0), ops.getBF16Type());
  });
  bool byRows = first.getTransposeRhs();
  Value all = b.matmul(first.getLhs(), b.concat(weights, !byRows), false, byRows);
  all = b.convert(b.mul(all, factors.front().scale.getValueAsDouble()), ops.getBF16Type());
  for (int64_t start = 0; const FirstFactor &factor : factors) {
    Value own = factor.rounding->getResult(0);
    own.replaceAllUsesWith(b.sliceAxis(all, -1, start, shapeOf(own).back()));
    start += shapeOf(own).back();
  }
}

} // namespace

void joinFirstFactors(ArrayRef<Operation *> ops) {
  llvm::MapVector<std::tuple<Value, Attribute, Attribute, int>, SmallVector<FirstFactor>> groups;
  for (Operation *op : ops)
    if (std::optional<FirstFactor> factor = matchFirstFactor(op))
      groups[{factor->product.getLhs(), factor->scale, op->getAttr(kPlaceAttr),
              factor->product.getTransposeRhs()}]
          .push_back(*factor);
  for (ArrayRef<FirstFactor> factors : llvm::make_second_range(groups))
    if (factors.size() > 1)
      join(factors);
}

void joinShallowTerms(Value sum) {
  SmallVector<Value> partialSums = {sum};
  while (auto addition = partialSums.back().getDefiningOp<BinaryOp>())
    partialSums.push_back(addition.getLhs());
  auto first = partialSums.back().getDefiningOp<MatmulOp>();
  SmallVector<Value> lhs, rhs;
  for (Value partial : llvm::reverse(llvm::drop_begin(partialSums))) {
    auto addition = partial.getDefiningOp<BinaryOp>();
    auto term = addition ? addition.getRhs().getDefiningOp<MatmulOp>() : first;
    if (term.getTransposeLhs() || term.getTransposeRhs() != first.getTransposeRhs() ||
        rankOf(term.getRhs()) != 2 || shapeOf(term.getLhs()).back() > kMostRank)
      break;
    lhs.push_back(term.getLhs());
    rhs.push_back(term.getRhs());
  }
  if (lhs.size() < 2)
    return;
  Value replaced = partialSums[partialSums.size() - lhs.size()];
  PlacingBuilder ops(sum.getContext());
  ops.setInsertionPointAfterValue(replaced);
  ops.place = placeOf(replaced);
  Builder b(ops, sum.getLoc());
  Value left = b.concat(lhs, rankOf(sum) - 1), right = b.concat(rhs, first.getTransposeRhs());
  replaced.replaceAllUsesWith(b.matmul(left, right, false, first.getTransposeRhs()));
}

} // namespace neb
