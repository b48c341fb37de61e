// Each elementwise function and conversion, on each of its types.
#include "test/conformance/Suite.h"

namespace neb::conformance {
namespace {

using mlir::Type;
using mlir::ValueRange;
using Values = llvm::SmallVector<mlir::Value>;

bool accepts(UnaryKind kind, Type type) {
  if (kind == UnaryKind::Not)
    return !type.isFloat();
  bool takesIntegers = kind == UnaryKind::Neg || kind == UnaryKind::Abs || kind == UnaryKind::Sign;
  return type.isFloat() || (takesIntegers && !type.isInteger(1));
}

bool accepts(BinaryKind kind, Type type) {
  using enum BinaryKind;
  if (kind == And || kind == Or || kind == Xor)
    return !type.isFloat();
  if (type.isInteger(1))
    return false;
  return kind == Shl || kind == Shr ? !type.isFloat() : kind != Pow || type.isFloat();
}

struct Sweep {
  /// Adds a case of two arguments with edge values, in rows that end within a vector.
  Case &add(llvm::StringRef what, Type element, double tolerance,
            llvm::function_ref<void(Builder &, mlir::Value, mlir::Value)> build) {
    Type type = mlir::RankedTensorType::get({40, 37}, element);
    std::string name;
    llvm::raw_string_ostream(name) << what << "_" << element;
    Case &test = suite.add(name, {type, type}, [&](Builder &b, ValueRange arguments) {
      build(b, arguments[0], arguments[1]);
      return Values();
    });
    test.draws.assign(2, {.special = true});
    test.tolerance = tolerance;
    return test;
  }

  void unary();
  void binary();
  void compareAndSelect();
  void convert();
  void move();
  void reduceIntegers();
  void scatter();
  void moderate();

  Suite &suite;
  mlir::Builder types{&suite.context};
  llvm::SmallVector<Type> computeTypes = {types.getI1Type(), types.getI8Type(), types.getI32Type(),
                                          types.getI64Type(), types.getF32Type()};
};

void Sweep::unary() {
  for (Type type : computeTypes)
    for (unsigned index = 0; index <= getMaxEnumValForUnaryKind(); ++index)
      if (auto kind = static_cast<UnaryKind>(index); accepts(kind, type))
        add(stringifyEnum(kind), type, 5e-7, [&](Builder &b, auto x, auto) { b.unary(kind, x); });
}

void Sweep::binary() {
  for (Type type : computeTypes)
    for (unsigned index = 0; index <= getMaxEnumValForBinaryKind(); ++index)
      if (auto kind = static_cast<BinaryKind>(index); accepts(kind, type))
        add(stringifyEnum(kind), type, 2e-7,
            [&](Builder &b, auto x, auto y) { b.binary(kind, x, y); });
}

void Sweep::compareAndSelect() {
  for (Type type : computeTypes)
    add("compare", type, 0, [&](Builder &b, auto x, auto y) {
      for (unsigned index = 0; index <= getMaxEnumValForPredicate(); ++index)
        b.compare(static_cast<Predicate>(index), x, y);
      b.select(b.compare(Predicate::Lt, x, y), y, x);
    });
}

void Sweep::convert() {
  llvm::SmallVector<Type> all = computeTypes;
  all.append({types.getF16Type(), types.getBF16Type()});
  for (Type from : all)
    add("convert", from, 0, [&](Builder &b, auto x, auto) {
      for (Type to : all)
        b.convert(x, to);
    });
}

void Sweep::move() {
  llvm::SmallVector<Type> all = computeTypes;
  all.append({types.getF16Type(), types.getBF16Type()});
  for (Type type : all)
    add("move", type, 0, [&](Builder &b, auto x, auto y) {
      b.transpose(x, {1, 0});
      b.concat({x, y}, 1);
      b.pad(b.sliceAxis(x, 1, 3, 1), {2, 0}, {45, 1});
      b.gather(x, b.iota({50}, types.getI32Type(), 0), 1);
    });
}

void Sweep::reduceIntegers() {
  for (Type type : llvm::ArrayRef(computeTypes).slice(1, 3))
    add("reduce", type, 0, [&](Builder &b, auto x, auto) {
      for (unsigned index = 0; index <= getMaxEnumValForReduceKind(); ++index)
        for (int64_t axis : {0, 1})
          b.reduce(static_cast<ReduceKind>(index), x, axis);
    });
}

void Sweep::scatter() {
  for (Type type : computeTypes)
    add("scatter", type, 1e-6, [&](Builder &b, auto x, auto y) {
      mlir::Value indices = b.binary(BinaryKind::Rem, b.iota({40}, types.getI32Type(), 0), 31);
      for (unsigned index = 0; index <= getMaxEnumValForScatterKind(); ++index)
        if (auto kind = static_cast<ScatterKind>(index);
            kind == ScatterKind::Replace || !type.isInteger(1))
          b.scatter(kind, x, indices, y, 0);
    });
  // Huge updates would cancel in the interpreter's doubles, and swallow small ones in f32.
  suite.cases.back().draws[1].special = false;
}

/// The functions of floats again, on numbers that fp16 holds exactly.
void Sweep::moderate() {
  Type real = types.getF32Type();
  auto moderate = [](Case &test, bool isPositive) {
    test.draws.assign(2, {.range = std::pair(isPositive ? 0.25 : -4, 4), .step = 1.0 / 64});
    test.fp16Tolerance = 1e-2;
  };
  for (unsigned index = 0; index <= getMaxEnumValForUnaryKind(); ++index) {
    using enum UnaryKind;
    if (auto kind = static_cast<UnaryKind>(index); accepts(kind, real))
      moderate(
          add(stringifyEnum(kind), real, 5e-7, [&](Builder &b, auto x, auto) { b.unary(kind, x); }),
          llvm::is_contained({Log, Log1p, Sqrt, Rsqrt}, kind));
  }
  for (unsigned index = 0; index <= getMaxEnumValForBinaryKind(); ++index) {
    using enum BinaryKind;
    if (auto kind = static_cast<BinaryKind>(index); accepts(kind, real))
      moderate(add(stringifyEnum(kind), real, 2e-7,
                   [&](Builder &b, auto x, auto y) { b.binary(kind, x, y); }),
               llvm::is_contained({Div, Rem, Pow}, kind));
  }
  moderate(add("move", real, 0,
               [&](Builder &b, auto x, auto y) {
                 mlir::Value least = b.select(b.compare(Predicate::Lt, x, y), x, y);
                 b.transpose(least, {1, 0});
                 b.concat({least, y}, 1);
                 b.pad(b.slice(least, {1, 2}, {13, 7}, {3, 5}), {2, 0}, {30, 9}, {2, 1});
                 b.reduce(ReduceKind::Max, least, 0);
               }),
           /*isPositive=*/false);
}

constexpr std::pair<const char *, void (Sweep::*)()> kSweeps[] = {
    {"sweep_unary", &Sweep::unary},
    {"sweep_binary", &Sweep::binary},
    {"sweep_compare_and_select", &Sweep::compareAndSelect},
    {"sweep_convert", &Sweep::convert},
    {"sweep_move", &Sweep::move},
    {"sweep_reduce_integers", &Sweep::reduceIntegers},
    {"sweep_scatter", &Sweep::scatter},
    {"sweep_moderate", &Sweep::moderate},
};

} // namespace

std::vector<std::string> sweepNames() {
  auto names = llvm::make_first_range(kSweeps);
  return {names.begin(), names.end()};
}

bool addSweep(Suite &suite, llvm::StringRef name) {
  for (auto [known, add] : kSweeps) {
    if (name == known) {
      (Sweep{suite}.*add)();
      return true;
    }
  }
  return false;
}

} // namespace neb::conformance
