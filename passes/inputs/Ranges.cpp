#include "passes/inputs/Ranges.h"

#include <llvm/IR/InstrTypes.h>

using namespace mlir;
using llvm::CmpInst;
using llvm::ConstantRange;

namespace neb {
namespace {

/// Larger constants are mostly broadcasts and iotas, whose ranges cost nothing to follow.
constexpr int64_t kMostEvaluatedElements = int64_t{1} << 16;

ConstantRange only(int64_t value) { return between(value, value); }

ConstantRange rangeOfType(Type element) {
  unsigned width = element.getIntOrFloatBitWidth();
  return width == 1 ? between(0, 1) : between(llvm::minIntN(width), llvm::maxIntN(width));
}

ConstantRange hull(const ConstantRange &first, const ConstantRange &second) {
  return first.unionWith(second, ConstantRange::Signed);
}

Range either(const Range &first, const Range &second) {
  Range result{ConstantRange::getEmpty(64), first.hasNoLabel || second.hasNoLabel};
  for (const ConstantRange &values : {first.values, second.values}) {
    if (values == only(kIgnoredLabel))
      result.hasNoLabel = true;
    else
      result.values = hull(result.values, values);
  }
  return result;
}

/// The range of some of a tensor's elements, which need not include its extremes.
Range someOf(Range range) {
  range.witness = {};
  return range;
}

Range sumOf(const Range &terms, int64_t fewest, int64_t most) {
  return {terms.whole().multiply(between(fewest, most))};
}

CmpInst::Predicate toLlvm(Predicate predicate) {
  switch (predicate) {
  case Predicate::Eq:
    return CmpInst::ICMP_EQ;
  case Predicate::Ne:
    return CmpInst::ICMP_NE;
  case Predicate::Lt:
    return CmpInst::ICMP_SLT;
  case Predicate::Le:
    return CmpInst::ICMP_SLE;
  case Predicate::Gt:
    return CmpInst::ICMP_SGT;
  case Predicate::Ge:
    break;
  }
  return CmpInst::ICMP_SGE;
}

ConstantRange combine(BinaryKind kind, const ConstantRange &lhs, const ConstantRange &rhs) {
  // LLVM leaves a division by zero out, and here it gives zero.
  ConstantRange byZero = rhs.contains(only(0)) ? only(0) : ConstantRange::getEmpty(64);
  switch (kind) {
  case BinaryKind::Add:
    return lhs.add(rhs);
  case BinaryKind::Sub:
    return lhs.sub(rhs);
  case BinaryKind::Mul:
    return lhs.smul_fast(rhs);
  case BinaryKind::Div:
    return hull(lhs.sdiv(rhs), byZero);
  case BinaryKind::Rem:
    return hull(lhs.srem(rhs), byZero);
  case BinaryKind::Max:
    return lhs.smax(rhs);
  case BinaryKind::Min:
    return lhs.smin(rhs);
  case BinaryKind::And:
    return lhs.binaryAnd(rhs);
  case BinaryKind::Or:
    return lhs.binaryOr(rhs);
  case BinaryKind::Xor:
    return lhs.binaryXor(rhs);
  default:
    return ConstantRange::getFull(64);
  }
}

} // namespace

ConstantRange between(int64_t least, int64_t most) {
  return ConstantRange::getNonEmpty(APInt(64, least, /*isSigned=*/true),
                                    APInt(64, most, /*isSigned=*/true) + 1);
}

ConstantRange Range::whole() const {
  return hasNoLabel ? hull(values, only(kIgnoredLabel)) : values;
}

Range Ranges::of(Value value) {
  if (auto found = known.find(value); found != known.end())
    return found->second;
  Range range = isFloat(value) ? Range() : compute(value);
  // What its type cannot hold wraps around.
  if (ConstantRange all = rangeOfType(elementTypeOf(value));
      !all.contains(range.whole()) || range.values.isSignWrappedSet() || range.values.isFullSet())
    range = {all};
  return known[value] = range;
}

Range Ranges::compute(Value value) {
  if (sizeOf(value) == 0)
    return {ConstantRange::getEmpty(64)};
  if (APInt splat; matchPattern(value, m_ConstantInt(&splat)))
    return {only(splat.getBitWidth() == 1 ? splat.isOne() : splat.getSExtValue())};
  if (sizeOf(value) <= kMostEvaluatedElements || value.getDefiningOp<ConstantOp>())
    if (const Tensor *constant = constants.get(value))
      return {between(std::ranges::min(constant->integers), std::ranges::max(constant->integers))};

  auto first = [&] { return of(value.getDefiningOp()->getOperand(0)); };
  return llvm::TypeSwitch<Operation *, Range>(value.getDefiningOp())
      .Case([&](InputOp op) { return ofInput(op); })
      .Case([&](IotaOp op) { return Range{between(0, shapeOf(op)[op.getAxis()] - 1)}; })
      .Case(
          [&](ArgmaxOp op) { return Range{between(0, shapeOf(op.getInput())[op.getAxis()] - 1)}; })
      .Case<ReshapeOp, TransposeOp, BroadcastOp>([&](auto) { return first(); })
      .Case<SliceOp, GatherOp>([&](auto) { return someOf(first()); })
      .Case([&](ConvertOp op) { return isFloat(op.getInput()) ? Range() : first(); })
      .Case([&](PadOp) { return either(first(), {only(0)}); })
      .Case([&](ConcatOp op) {
        Range range{ConstantRange::getEmpty(64)};
        for (Value part : op.getInputs())
          range = either(range, of(part));
        return range;
      })
      .Case([&](CumsumOp op) { return sumOf(first(), 1, shapeOf(op)[op.getAxis()]); })
      .Case([&](ReduceOp op) {
        int64_t terms = sizeOf(op.getInput()) / sizeOf(op);
        if (terms == 0 || op.getKind() == ReduceKind::Prod)
          return Range();
        return op.getKind() == ReduceKind::Sum ? sumOf(first(), terms, terms) : someOf(first());
      })
      .Case([&](UnaryOp op) { return ofUnary(op); })
      .Case([&](BinaryOp op) { return ofBinary(op); })
      .Case([&](CompareOp op) { return ofCompare(op); })
      .Case([&](SelectOp op) { return ofSelect(op); })
      .Default(Range());
}

Range Ranges::ofInput(InputOp input) const {
  StoredAttr stored = input.getStored(mode);
  if (!stored)
    return {};
  StringRef name = input.getName();
  Range range{.hasNoLabel = name.substr(name.rfind('/') + 1) == StringRef(kLabelsInput)};
  if (stored.getLeast() && stored.getMost()) {
    range.values = between(*stored.getLeast(), *stored.getMost());
    range.witness = input;
  }
  if (!trustsLimits || !input.getLimit())
    return range;
  return {range.values.intersectWith(between(0, *input.getLimit() - 1), ConstantRange::Signed),
          range.hasNoLabel};
}

Range Ranges::ofUnary(UnaryOp op) {
  ConstantRange input = of(op.getInput()).whole();
  switch (op.getKind()) {
  case UnaryKind::Neg:
    return {only(0).sub(input)};
  case UnaryKind::Abs:
    return {input.abs()};
  case UnaryKind::Not:
    return {only(elementTypeOf(op).isInteger(1) ? 1 : -1).sub(input)};
  default:
    return {between(-1, 1)}; // Only `sign` is left for integers.
  }
}

Range Ranges::ofBinary(BinaryOp op) {
  Range lhs = of(op.getLhs()), rhs = of(op.getRhs());
  BinaryKind kind = op.getKind();
  Range result{combine(kind, lhs.whole(), rhs.whole())};
  // A shift or a scaling that keeps the order takes extremes to extremes.
  auto keepsExtremes = [&](const Range &data, const Range &other) {
    return !data.hasNoLabel && other.whole().isSingleElement() &&
           (kind == BinaryKind::Add || kind == BinaryKind::Sub ||
            ((kind == BinaryKind::Mul || kind == BinaryKind::Div) && other.least() > 0));
  };
  if (lhs.witness && keepsExtremes(lhs, rhs))
    result.witness = lhs.witness;
  else if ((kind == BinaryKind::Add || kind == BinaryKind::Mul) && keepsExtremes(rhs, lhs))
    result.witness = rhs.witness;
  return result;
}

Range Ranges::ofCompare(CompareOp op) {
  if (isFloat(op.getLhs()))
    return {};
  ConstantRange lhs = of(op.getLhs()).whole(), rhs = of(op.getRhs()).whole();
  CmpInst::Predicate predicate = toLlvm(op.getPredicate());
  if (lhs.icmp(predicate, rhs))
    return {only(1)};
  return {lhs.icmp(CmpInst::getInversePredicate(predicate), rhs) ? only(0) : between(0, 1)};
}

Range Ranges::ofSelect(SelectOp op) {
  Value condition = op.getCondition();
  if (Range flags = of(condition); flags.values.isSingleElement())
    return someOf(of(flags.least() == 1 ? op.getOnTrue() : op.getOnFalse()));
  return either(ofBranch(op.getOnTrue(), condition, /*holds=*/true),
                ofBranch(op.getOnFalse(), condition, /*holds=*/false));
}

Range Ranges::ofBranch(Value branch, Value condition, bool holds) {
  if (auto negation = condition.getDefiningOp<UnaryOp>())
    return ofBranch(branch, negation.getInput(), !holds);
  Range range = of(branch);
  auto test = condition.getDefiningOp<CompareOp>();
  if (!test || test.getLhs() != branch)
    return range;
  CmpInst::Predicate predicate = toLlvm(test.getPredicate());
  ConstantRange chosen = ConstantRange::makeAllowedICmpRegion(
      holds ? predicate : CmpInst::getInversePredicate(predicate), of(test.getRhs()).whole());
  return {range.values.intersectWith(chosen, ConstantRange::Signed),
          range.hasNoLabel && chosen.contains(only(kIgnoredLabel))};
}

} // namespace neb
