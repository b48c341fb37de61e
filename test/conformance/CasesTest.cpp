// The written cases, and each elementwise function and conversion on each of its types.
#include "backends/fusion/Schedule.h"
#include "test/conformance/Suite.h"

#include <gtest/gtest.h>

namespace neb::conformance {
namespace {

using mlir::Type;
using mlir::ValueRange;
using Values = llvm::SmallVector<mlir::Value>;

std::vector<std::string> caseFiles() {
  std::vector<std::string> names;
  for (const auto &entry : std::filesystem::directory_iterator(NEB_CASES_FOLDER))
    names.push_back(entry.path().stem());
  llvm::sort(names);
  return names;
}

class CaseFile : public testing::TestWithParam<std::string> {
protected:
  void SetUp() override { suite.load(fmt::format("{}/{}.mlir", NEB_CASES_FOLDER, GetParam())); }
  Suite suite;
};

TEST_P(CaseFile, MatchesTheInterpreter) {
  for (const DeviceTarget &target : runnableTargets())
    suite.check(target);
}

TEST_P(CaseFile, FusesAsStated) {
  for (Case &test : suite.cases) {
    SCOPED_TRACE(test.stage.getName().str());
    fusion::ConstantPool constants;
    Result<fusion::Schedule> schedule = fusion::scheduleStage(test.stage, constants);
    ASSERT_TRUE(schedule);
    if (auto steps = test.stage->getAttrOfType<mlir::IntegerAttr>("steps"))
      EXPECT_EQ(schedule->steps.size(), steps.getInt());
    if (auto bytes = test.stage->getAttrOfType<mlir::IntegerAttr>("most_scratch"))
      EXPECT_LE(schedule->scratchBytes, bytes.getInt());
  }
}

INSTANTIATE_TEST_SUITE_P(All, CaseFile, testing::ValuesIn(caseFiles()),
                         [](const auto &info) { return info.param; });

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

class Sweep : public testing::Test {
protected:
  /// Adds a case of two arguments with edge values, in rows that end within a vector.
  void add(llvm::StringRef what, Type element, double tolerance,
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
  }

  void TearDown() override {
    for (const DeviceTarget &target : runnableTargets())
      suite.check(target);
  }

  Suite suite;
  mlir::Builder types{&suite.context};
  llvm::SmallVector<Type> computeTypes = {types.getI1Type(), types.getI8Type(), types.getI32Type(),
                                          types.getI64Type(), types.getF32Type()};
};

TEST_F(Sweep, Unary) {
  for (Type type : computeTypes)
    for (unsigned index = 0; index <= getMaxEnumValForUnaryKind(); ++index)
      if (auto kind = static_cast<UnaryKind>(index); accepts(kind, type))
        add(stringifyEnum(kind), type, 5e-7, [&](Builder &b, auto x, auto) { b.unary(kind, x); });
}

TEST_F(Sweep, Binary) {
  for (Type type : computeTypes)
    for (unsigned index = 0; index <= getMaxEnumValForBinaryKind(); ++index)
      if (auto kind = static_cast<BinaryKind>(index); accepts(kind, type))
        add(stringifyEnum(kind), type, 2e-7,
            [&](Builder &b, auto x, auto y) { b.binary(kind, x, y); });
}

TEST_F(Sweep, CompareAndSelect) {
  for (Type type : computeTypes)
    add("compare", type, 0, [&](Builder &b, auto x, auto y) {
      for (unsigned index = 0; index <= getMaxEnumValForPredicate(); ++index)
        b.compare(static_cast<Predicate>(index), x, y);
      b.select(b.compare(Predicate::Lt, x, y), y, x);
    });
}

TEST_F(Sweep, Convert) {
  llvm::SmallVector<Type> all = computeTypes;
  all.append({types.getF16Type(), types.getBF16Type()});
  for (Type from : all)
    add("convert", from, 0, [&](Builder &b, auto x, auto) {
      for (Type to : all)
        b.convert(x, to);
    });
}

TEST_F(Sweep, Move) {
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

TEST_F(Sweep, ReduceIntegers) {
  for (Type type : llvm::ArrayRef(computeTypes).slice(1, 3))
    add("reduce", type, 0, [&](Builder &b, auto x, auto) {
      for (unsigned index = 0; index <= getMaxEnumValForReduceKind(); ++index)
        for (int64_t axis : {0, 1})
          b.reduce(static_cast<ReduceKind>(index), x, axis);
    });
}

TEST_F(Sweep, Scatter) {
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

} // namespace
} // namespace neb::conformance
