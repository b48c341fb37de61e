#include "passes/simplify/ElementFacts.h"

#include "passes/simplify/Rules.h"

#include <llvm/ADT/SetVector.h>

#include <cmath>

using namespace mlir;

namespace neb::simplify {
namespace {

/// Where reasoning shows nothing, a constant of this size is computed. A sequence's positions fit.
constexpr int64_t kMostCheapElements = int64_t{1} << 21;
/// The same for a mask that comes from an op about which nothing is known, such as a running sum.
constexpr int64_t kMostOpaqueElements = int64_t{1} << 26;
/// The sum of two whole numbers up to this is exact in a `double`.
constexpr double kLargestExact = 0x1p52;

std::optional<double> findUniform(const Tensor &tensor, Band band) {
  ArrayRef<int64_t> shape = tensor.shape();
  std::optional<double> found;
  for (int64_t i = 0; i < tensor.size(); ++i) {
    int64_t diagonal =
        band == kEverywhere ? 0 : i % shape.back() - i / shape.back() % shape.end()[-2];
    if (diagonal < band.least || diagonal > band.most)
      continue;
    if (found && found != tensor.number(i))
      return std::nullopt;
    found = tensor.number(i);
  }
  return found;
}

std::optional<Affine> findAffine(const Tensor &tensor) {
  Affine form{tensor.number(0), SmallVector<double, 4>(tensor.shape().size())};
  // Each axis, from the last, repeats the block of `stride` elements within it one step higher.
  int64_t stride = 1;
  for (auto [size, step] : llvm::reverse(llvm::zip(tensor.shape(), form.steps))) {
    step = size == 1 ? 0 : tensor.number(stride) - form.first;
    for (int64_t i = stride; i < stride * size; ++i)
      if (tensor.number(i) != tensor.number(i - stride) + step)
        return std::nullopt;
    stride *= size;
  }
  return form;
}

/// Whether `value`'s type holds every element of `form`, so that nothing has rounded or wrapped.
bool isExact(const Affine &form, Value value) {
  double largest = std::abs(form.first);
  for (auto [step, size] : llvm::zip(form.steps, shapeOf(value)))
    largest += std::abs(step) * static_cast<double>(size - 1);
  auto real = dyn_cast<FloatType>(elementTypeOf(value));
  unsigned bits = real ? real.getFPMantissaWidth() : typeOf(value).getElementTypeBitWidth() - 1;
  auto isWhole = [](double number) { return number == std::floor(number); };
  return isWhole(form.first) && llvm::all_of(form.steps, isWhole) &&
         largest < std::min(std::exp2(bits), kLargestExact);
}

/// `form + factor * other`
Affine addScaled(Affine form, double factor, const Affine &other) {
  form.first += factor * other.first;
  for (auto [step, otherStep] : llvm::zip(form.steps, other.steps))
    step += factor * otherStep;
  return form;
}

/// The result of an elementwise op whose operands hold these numbers.
std::optional<double> evaluateScalar(Operation *op, ArrayRef<std::optional<double>> numbers) {
  OpBuilder detached(op->getContext());
  Builder b(detached, op->getLoc());
  OwningOpRef<Operation *> scalar = cloneWith(b, op, op->getOperands(), {}).getDefiningOp();
  Tensors scalars;
  for (auto [operand, number] : llvm::zip(op->getOperands(), numbers)) {
    Tensor &tensor = scalars.emplace_back(typeOf(operand).clone(ArrayRef<int64_t>()));
    if (isFloat(operand))
      tensor.reals.front() = *number;
    else
      tensor.integers.front() = static_cast<int64_t>(*number);
  }
  auto values =
      evaluate(scalar.get(), llvm::to_vector(llvm::make_pointer_range(std::as_const(scalars))));
  return values ? std::optional(values->front().number(0)) : std::nullopt;
}

/// The result of a comparison whose left side minus its right lies from `least` to `most`.
std::optional<double> decide(Predicate predicate, double least, double most) {
  using enum Predicate;
  bool ifLess = llvm::is_contained({Lt, Le, Ne}, predicate);
  bool ifEqual = llvm::is_contained({Le, Eq, Ge}, predicate);
  bool ifGreater = llvm::is_contained({Gt, Ge, Ne}, predicate);
  auto canBe = [&](bool result) {
    return (least < 0 && ifLess == result) || (most > 0 && ifGreater == result) ||
           (least <= 0 && most >= 0 && ifEqual == result);
  };
  return canBe(true) != canBe(false) ? std::optional<double>(canBe(true)) : std::nullopt;
}

} // namespace

/// An axis can always be split, but merges with the next only if it goes on where that one ends.
std::optional<Affine> Affine::reshaped(ArrayRef<int64_t> from, ArrayRef<int64_t> to) const {
  Affine result{first, SmallVector<double, 4>(to.size())};
  double step = 0;
  int64_t run = 1;
  size_t source = from.size();
  for (auto [size, resultStep] : llvm::reverse(llvm::zip(to, result.steps))) {
    for (; run % size != 0; run *= from[source]) {
      --source;
      if (run == 1)
        step = steps[source];
      else if (from[source] > 1 && steps[source] != step * static_cast<double>(run))
        return std::nullopt;
    }
    resultStep = step;
    step *= static_cast<double>(size);
    run /= size;
  }
  return result;
}

/// The extremes of a row lie at the ends of its part.
std::pair<double, double> Affine::extremes(ArrayRef<int64_t> shape, Band band) const {
  double least = first, most = first;
  for (auto [size, step] : llvm::zip(shape.drop_back(band == kEverywhere ? 0 : 2), steps))
    (step < 0 ? least : most) += step * static_cast<double>(size - 1);
  if (band == kEverywhere)
    return {least, most};
  double low = HUGE_VAL, high = -HUGE_VAL;
  for (int64_t row = 0; row < shape.end()[-2]; ++row) {
    int64_t left = std::max<int64_t>(row + band.least, 0);
    int64_t right = std::min(row + band.most, shape.back() - 1);
    if (left > right)
      continue;
    for (int64_t column : {left, right}) {
      double number =
          steps.end()[-2] * static_cast<double>(row) + steps.back() * static_cast<double>(column);
      low = std::min(low, number);
      high = std::max(high, number);
    }
  }
  return {least + low, most + high};
}

bool spansBothAxes(Value value) {
  return rankOf(value) >= 2 && !llvm::is_contained(shapeOf(value).take_back(2), 1);
}

bool keepsPlaces(Operation *op) {
  if (auto reshape = dyn_cast<ReshapeOp>(op))
    return rankOf(reshape) >= 2 &&
           shapeOf(reshape).take_back(2) == shapeOf(reshape.getInput()).take_back(2);
  return isElementwise(op) || isa<BroadcastOp>(op);
}

const Tensor *ElementFacts::evaluateWithin(Value value, int64_t limit) {
  if (sizeOf(value) == 0 || !isConstant(value))
    return nullptr;
  llvm::SetVector<Value> needed;
  needed.insert(value);
  for (size_t i = 0; i < needed.size(); ++i) {
    Value next = needed[i];
    bool isStored = next.getDefiningOp<ConstantOp>() && !matchSplat(next);
    if (!isStored && sizeOf(next) > limit)
      return nullptr;
    needed.insert_range(next.getDefiningOp()->getOperands());
  }
  return evaluator.get(value);
}

std::optional<double> ElementFacts::inspectOpaque(Value value, Band band) {
  const Tensor *known = band == kEverywhere ? nullptr : evaluateWithin(value, kMostOpaqueElements);
  return known ? findUniform(*known, band) : std::nullopt;
}

std::optional<double> ElementFacts::combineUniform(Operation *op, Band band) {
  auto numbers =
      llvm::map_to_vector(op->getOperands(), [&](Value each) { return uniform(each, band); });
  if (isa<SelectOp>(op) && numbers[0])
    return numbers[*numbers[0] != 0 ? 1 : 2];
  if (isa<SelectOp>(op))
    return numbers[1] == numbers[2] ? numbers[1] : std::nullopt;
  if (!llvm::is_contained(numbers, std::nullopt))
    return evaluateScalar(op, numbers);

  Value result = op->getResult(0);
  auto any = [&](double number) { return llvm::is_contained(numbers, number); };
  bool isProduct = matchBinary(result, BinaryKind::And) || matchBinary(result, BinaryKind::Mul);
  if (isProduct && any(0) && !(isFloat(result) && isConstant(result)))
    return 0;
  if (matchBinary(result, BinaryKind::Or) && elementTypeOf(result).isInteger(1) && any(1))
    return 1;
  auto compare = dyn_cast<CompareOp>(op);
  if (!compare || !isConstant(result))
    return std::nullopt;
  std::optional<Affine> lhs = affine(compare.getLhs()), rhs = affine(compare.getRhs());
  if (!lhs || !rhs)
    return numbers[0] || numbers[1] ? std::nullopt : inspectOpaque(result, band);
  auto [least, most] = addScaled(*lhs, -1, *rhs).extremes(shapeOf(result), band);
  return decide(compare.getPredicate(), least, most);
}

std::optional<double> ElementFacts::inferUniform(Operation *op, Band band) {
  if (isElementwise(op))
    return combineUniform(op, band);
  if (keepsPlaces(op) || (band == kEverywhere && isa<ReshapeOp, TransposeOp, SliceOp>(op)))
    return uniform(op->getOperand(0), band);
  int64_t rank = rankOf(op->getResult(0));
  if (auto slice = dyn_cast<SliceOp>(op); slice && slice.getSteps().take_back(2).equals({1, 1})) {
    int64_t shift = slice.getStarts()[rank - 1] - slice.getStarts()[rank - 2];
    return uniform(slice.getInput(), {band.least + shift, band.most + shift});
  }
  if (auto transpose = dyn_cast<TransposeOp>(op);
      transpose && transpose.getPermutation().take_back(2).equals({rank - 1, rank - 2}))
    return uniform(transpose.getInput(), {-band.most, -band.least});
  return inspectOpaque(op->getResult(0), band);
}

std::optional<double> ElementFacts::uniform(Value value, Band band) {
  if (!spansBothAxes(value))
    band = kEverywhere;
  std::pair key(value.getAsOpaquePointer(), band);
  if (auto found = uniforms.find(key); found != uniforms.end())
    return found->second;
  std::optional<double> number = matchSplat(value);
  if (Operation *op = value.getDefiningOp();
      !number && op->getNumResults() == 1 && !isa<IotaOp>(op))
    number = inferUniform(op, band);
  if (std::optional<Affine> form = number ? std::nullopt : affine(value)) {
    if (auto [least, most] = form->extremes(shapeOf(value), band); least == most)
      number = least;
  } else if (const Tensor *known = number ? nullptr : evaluateWithin(value, kMostCheapElements)) {
    number = findUniform(*known, band);
  }
  if (number && !isFloat(value) && std::abs(*number) > kLargestExact)
    number.reset();
  return uniforms[key] = number;
}

std::optional<Affine> ElementFacts::inferAffine(Operation *op) {
  Value result = op->getResult(0);
  Affine zero{0, SmallVector<double, 4>(rankOf(result))};
  if (std::optional<double> number = matchSplat(result))
    return Affine{*number, zero.steps};
  if (auto iota = dyn_cast<IotaOp>(op)) {
    zero.steps[iota.getAxis()] = 1;
    return zero;
  }
  if (auto select = dyn_cast<SelectOp>(op)) {
    std::optional<double> condition = uniform(select.getCondition(), kEverywhere);
    return condition ? affine(op->getOperand(*condition != 0 ? 1 : 2)) : std::nullopt;
  }
  if (auto slice = dyn_cast<SliceOp>(op)) {
    // ONNX stacks the coordinates of a scatter, and the importer takes them apart again.
    Value source = slice.getInput();
    Shape starts(slice.getStarts());
    if (auto concat = source.getDefiningOp<ConcatOp>()) {
      int64_t axis = concat.getAxis();
      auto part = concat.getInputs().begin();
      for (; starts[axis] >= shapeOf(*part)[axis]; ++part)
        starts[axis] -= shapeOf(*part)[axis];
      source = *part;
      if (starts[axis] + (shapeOf(result)[axis] - 1) * slice.getSteps()[axis] >=
          shapeOf(source)[axis])
        return std::nullopt;
    }
    std::optional<Affine> form = affine(source);
    for (size_t axis = 0; form && axis < starts.size(); ++axis) {
      form->first += form->steps[axis] * static_cast<double>(starts[axis]);
      form->steps[axis] *= static_cast<double>(slice.getSteps()[axis]);
    }
    return form;
  }

  if (!isa<BroadcastOp, ConvertOp, ReshapeOp, TransposeOp, UnaryOp, BinaryOp>(op))
    return std::nullopt;
  std::optional<Affine> form = affine(op->getOperand(0));
  if (!form || isa<BroadcastOp, ConvertOp>(op))
    return form;
  if (isa<ReshapeOp>(op))
    return form->reshaped(shapeOf(op->getOperand(0)), shapeOf(result));
  if (auto transpose = dyn_cast<TransposeOp>(op))
    return Affine{form->first, llvm::map_to_vector<4>(transpose.getPermutation(),
                                                      [&](int64_t i) { return form->steps[i]; })};
  if (matchUnary(result, UnaryKind::Neg))
    return addScaled(zero, -1, *form);
  std::optional<Affine> other = isa<BinaryOp>(op) ? affine(op->getOperand(1)) : std::nullopt;
  if (!other)
    return std::nullopt;
  BinaryKind kind = cast<BinaryOp>(op).getKind();
  if (kind == BinaryKind::Add || kind == BinaryKind::Sub)
    return addScaled(*form, kind == BinaryKind::Add ? 1 : -1, *other);
  if (form->steps == zero.steps)
    std::swap(form, other);
  if (kind == BinaryKind::Mul && other->steps == zero.steps)
    return addScaled(zero, other->first, *form);
  return std::nullopt;
}

std::optional<Affine> ElementFacts::affine(Value value) {
  if (auto found = affines.find(value); found != affines.end())
    return found->second;
  if (sizeOf(value) == 0 || !isConstant(value))
    return std::nullopt;
  std::optional<Affine> form = inferAffine(value.getDefiningOp());
  if (const Tensor *known = form ? nullptr : evaluateWithin(value, kMostCheapElements))
    form = findAffine(*known);
  if (form)
    for (auto [step, size] : llvm::zip(form->steps, shapeOf(value)))
      step = size == 1 ? 0 : step;
  return affines[value] = form && isExact(*form, value) ? form : std::nullopt;
}

} // namespace neb::simplify
