// Every gradient rule against finite differences, in double precision.

#include "ir/Decompose.h"
#include "passes/Passes.h"
#include "passes/autodiff/Rules.h"
#include "test/unit/passes/Workbench.h"

#include <set>

using namespace mlir;

namespace neb {
namespace {

struct Bench : Workbench {
  Bench() : Workbench(GraphMode::Train, 2) {}
  Value any(Sizes shape) { return weight(shape, ops.getF64Type(), -2, 2); }
  Value positive(Sizes shape) { return weight(shape, ops.getF64Type(), 0.5, 2); }
  Value integers(Sizes shape, int low, int high) {
    return constant(shape, ops.getI32Type(), low, high);
  }
  Value list(ArrayRef<int32_t> values) { return b.constant(ops.getI32TensorAttr(values)); }
};

using Case = std::function<Value(Bench &)>;
using Cases = std::map<std::string, Case>;

template <typename Kind>
void forEachKind(std::optional<Kind> (*symbolize)(uint32_t), function_ref<void(Kind)> visit) {
  for (uint32_t i = 0; symbolize(i); ++i)
    visit(*symbolize(i));
}

void addElementwise(Cases &cases) {
  forEachKind<UnaryKind>(symbolizeUnaryKind, [&](UnaryKind kind) {
    using enum UnaryKind;
    bool positive = llvm::is_contained({Log, Log1p, Sqrt, Rsqrt}, kind);
    if (kind != Not)
      cases[stringifyEnum(kind).str()] = [=](Bench &t) {
        Value x = positive ? t.positive({3, 4}) : t.any({3, 4});
        return t.b.add(t.b.unary(kind, x), x);
      };
  });
  forEachKind<BinaryKind>(symbolizeBinaryKind, [&](BinaryKind kind) {
    using enum BinaryKind;
    if (!llvm::is_contained({And, Or, Xor, Shl, Shr}, kind))
      cases[stringifyEnum(kind).str()] = [=](Bench &t) {
        return t.b.binary(kind, t.positive({3, 4}), t.positive({3, 4}));
      };
  });
  cases["squareOfNegative"] = [](Bench &t) { return t.b.binary(BinaryKind::Pow, t.any({5}), 2); };
  cases["select"] = [](Bench &t) {
    return t.b.select(t.b.compare(Predicate::Gt, t.any({8}), 0), t.any({8}), t.any({8}));
  };
  cases["convert"] = [](Bench &t) -> Value {
    Value x = t.any({4});
    return t.b.create<ConvertOp>(x.getType(), x);
  };
}

void addMovement(Cases &cases) {
  cases["reshape"] = [](Bench &t) { return t.b.reshape(t.any({2, 6}), {3, 4}); };
  cases["transpose"] = [](Bench &t) { return t.b.transpose(t.any({2, 3, 4}), {1, 2, 0}); };
  cases["broadcast"] = [](Bench &t) { return t.b.broadcast(t.any({3, 1}), {2, 3, 4}); };
  cases["slice"] = [](Bench &t) { return t.b.slice(t.any({4, 7}), {1, 1}, {2, 3}, {1, 2}); };
  cases["pad"] = [](Bench &t) { return t.b.pad(t.any({2, 3}), {1, 1}, {4, 7}, {1, 2}); };
  cases["concat"] = [](Bench &t) {
    Value twice = t.any({2, 1});
    return t.b.concat({twice, t.any({2, 3}), twice}, 1);
  };
  cases["gather"] = [](Bench &t) {
    return t.b.gather(t.any({2, 4, 3}), t.integers({3, 2}, -4, 4), 1);
  };
  forEachKind<ScatterKind>(symbolizeScatterKind, [&](ScatterKind kind) {
    cases["scatter_" + stringifyEnum(kind).str()] = [=](Bench &t) {
      Value updates =
          kind == ScatterKind::Mul ? t.constant({2, 3}, t.ops.getF64Type(), -2, 2) : t.any({2, 3});
      Value indices = t.list({3, 0, kind == ScatterKind::Replace ? 1 : 3});
      return t.b.scatter(kind, t.any({2, 4}), indices, updates, 1);
    };
  });
}

void addReductions(Cases &cases) {
  forEachKind<ReduceKind>(symbolizeReduceKind, [&](ReduceKind kind) {
    cases["reduce_" + stringifyEnum(kind).str()] = [=](Bench &t) {
      return t.b.reduce(kind, t.any({2, 3, 2}), {0, 2});
    };
  });
  cases["productWithZeros"] = [](Bench &t) {
    Value x = t.any({3, 3});
    for (int i : {0, 3, 4})
      t.interpreter.variables.at("w0").reals[i] = 0;
    return t.b.reduce(ReduceKind::Prod, x, 1);
  };
  for (bool reverse : {false, true})
    cases[fmt::format("cumsum_{}", reverse)] = [=](Bench &t) -> Value {
      return t.b.create<CumsumOp>(t.any({2, 4, 3}), 1, reverse);
    };
  for (int form = 0; form < 8; ++form)
    cases[fmt::format("matmul_{}", form)] = [=](Bench &t) {
      bool left = form & 1, right = form & 2, shared = form & 4;
      Shape lhs = left ? Shape{2, 4, 3} : Shape{2, 3, 4};
      Shape rhs = right ? Shape{2, 5, 4} : Shape{2, 4, 5};
      return t.b.matmul(t.any(lhs), t.any(ArrayRef(rhs).drop_front(shared)), left, right);
    };
}

void addComposites(Cases &cases) {
  for (bool approximate : {false, true})
    cases[fmt::format("gelu_{}", approximate)] = [=](Bench &t) -> Value {
      return t.b.create<GeluOp>(t.any({12}), approximate);
    };
  cases["silu"] = [](Bench &t) -> Value { return t.b.create<SiluOp>(t.any({12})); };
  cases["softmax"] = [](Bench &t) -> Value { return t.b.create<SoftmaxOp>(t.any({3, 5})); };
  cases["layerNorm"] = [](Bench &t) -> Value {
    return t.b.create<LayerNormOp>(t.any({2, 3, 5}), t.any({5}), t.any({5}), 0.01);
  };
  cases["rmsNorm"] = [](Bench &t) -> Value {
    return t.b.create<RmsNormOp>(t.any({2, 3, 5}), t.any({5}), 0.01);
  };
  cases["crossEntropy"] = [](Bench &t) -> Value {
    return t.b.create<CrossEntropyOp>(RankedTensorType::get({3}, t.ops.getF64Type()), t.any({3, 5}),
                                      t.list({4, -100, 0}));
  };
  cases["dropout"] = [](Bench &t) -> Value {
    return t.b.create<DropoutOp>(t.any({2, 3, 5}), t.list({7, -8}), 0.4, 3);
  };
  for (bool transposed : {false, true})
    cases[fmt::format("rotary_{}", transposed)] = [=](Bench &t) -> Value {
      return t.b.create<RotaryOp>(t.any({3, 4}), t.any({3, 4}), t.any({3, 4}), transposed);
    };
  for (int form : {0, 1, 2, 3, 4, 5, 6, 7, 8, 16, 20, 32, 33, 63})
    cases[fmt::format("attention_{}", form)] = [=](Bench &t) -> Value {
      Value bias = form & 1 ? t.b.broadcast(t.any({2, 3, 4}), {2, 2, 3, 4}) : Value();
      Value keys = form & 2 ? t.list({7, -8}) : Value();
      int64_t groups = form & 8 ? 1 : 2;
      return t.b
          .create<AttentionOp>(RankedTensorType::get({2, 2, 3, 2}, t.ops.getF64Type()), Type(),
                               t.any({2, 2, 3, 3}), t.any({2, groups, 4, 3}),
                               t.any({2, groups, 4, 2}), bias, keys, 0.7, (form & 4) != 0,
                               keys ? 0.3 : 0, 5, form & 16 ? 2 : 0, form & 32 ? 0.8 : 0)
          .getResult();
    };
  // As attention sinks use it. Its two terms count only as their sum.
  cases["attention_log_sum_exp"] = [](Bench &t) -> Value {
    auto type = [&](ArrayRef<int64_t> shape) {
      return RankedTensorType::get(shape, t.ops.getF64Type());
    };
    auto op = t.b.create<AttentionOp>(type({1, 2, 3, 2}), type({2, 1, 2, 3}), t.any({1, 2, 3, 3}),
                                      t.any({1, 1, 4, 3}), t.any({1, 1, 4, 2}), Value(), Value(),
                                      0.7, true, 0, 0, 0, 0);
    return t.b.mul(op.getResult(), t.b.reshape(t.b.sum(op.getLogSumExp(), 0), {1, 2, 3, 1}));
  };
  for (bool transposed : {false, true})
    cases[fmt::format("routed_{}", transposed)] = [=](Bench &t) {
      return t.b.routedMatmul(t.any({5, 2}), t.any(transposed ? Shape{3, 4, 2} : Shape{3, 2, 4}),
                              t.list({2, 0, 2, 2, 0}), transposed);
    };
  // The longer one has several chunks, of which the last is not full.
  for (int64_t length : {5, 70})
    cases[fmt::format("gatedDelta_{}", length)] = [=](Bench &t) -> Value {
      auto within = [&](int64_t width, double low, double high) {
        return t.weight({1, 1, length, width}, t.ops.getF64Type(), low, high);
      };
      return t.b.create<GatedDeltaOp>(within(2, -1, 1), within(2, -0.7, 0.7), within(3, -1, 1),
                                      within(1, -0.5, 0), within(1, 0, 1));
    };
}

Cases allCases() {
  Cases cases;
  for (auto add : {addElementwise, addMovement, addReductions, addComposites})
    add(cases);
  return cases;
}

/// Weighs each element of the case's result differently, so that no error can cancel.
void attachLoss(Bench &t, Value result) {
  Value mix = t.constant(shapeOf(result), t.ops.getF64Type(), -1, 1);
  t.b.create<OutputOp>(kLossSumOutput, t.b.sumTo(t.b.mul(result, mix), {}));
}

std::map<std::string, std::vector<double>> finiteDifferences(Bench &t) {
  constexpr double kStep = 1e-6;
  std::map<std::string, std::vector<double>> slopes;
  for (auto &[name, weight] : t.interpreter.variables)
    for (double &x : weight.reals) {
      auto lossAt = [&, centre = x](double offset) {
        x = centre + offset;
        double loss = t.run().at(std::string(kLossSumOutput)).reals[0];
        x = centre;
        return loss;
      };
      slopes[name].push_back((lossAt(kStep) - lossAt(-kStep)) / (2 * kStep));
    }
  return slopes;
}

void expectGradients(Bench &t, const std::map<std::string, std::vector<double>> &slopes) {
  NamedTensors weights = t.interpreter.variables;
  t.run();
  for (const auto &[name, expected] : slopes) {
    auto found = t.interpreter.variables.find(name + ".gradient.0");
    for (auto [i, slope] : llvm::enumerate(expected))
      EXPECT_NEAR(found == t.interpreter.variables.end() ? 0 : found->second.reals[i], slope, 1e-7)
          << name << "[" << i << "]";
  }
  t.interpreter.variables = weights;
}

class Gradient : public testing::TestWithParam<std::string> {};

TEST_P(Gradient, MatchesFiniteDifferences) {
  Bench t;
  attachLoss(t, allCases().at(GetParam())(t));
  auto slopes = finiteDifferences(t);
  ASSERT_FALSE(slopes.empty());
  ASSERT_TRUE(t.runPasses("neb-differentiate"));
  expectGradients(t, slopes);

  // The same through each composite's definition by primitives.
  double loss = t.run().at(std::string(kLossSumOutput)).reals[0];
  std::erase_if(t.interpreter.variables, [&](auto &each) { return !slopes.contains(each.first); });
  decomposeAll(t.graph, [](Operation *) { return false; });
  expectGradients(t, slopes);
  EXPECT_NEAR(t.run().at(std::string(kLossSumOutput)).reals[0], loss, 1e-12);
}

INSTANTIATE_TEST_SUITE_P(Rules, Gradient,
                         testing::ValuesIn(llvm::to_vector_of<std::string>(
                             llvm::make_first_range(static_cast<const Cases &>(allCases())))),
                         [](const auto &info) { return info.param; });

TEST(Gradient, EveryRuleHasACase) {
  // It has no value in one graph alone; test/e2e/test_embedding.py has its gradient.
  std::set<std::string> covered{WholeBatchOp::getOperationName().str()};
  for (const auto &[name, build] : allCases()) {
    Bench t;
    build(t);
    t.graph.walk([&](Operation *op) { covered.insert(op->getName().getStringRef().str()); });
  }
  Bench t;
  attachLoss(t, t.any({1}));
  ASSERT_TRUE(t.runPasses("neb-differentiate"));
  int rules = 0;
  for (RegisteredOperationName name : t.context.getRegisteredOperations())
    if (name.hasInterface<Differentiable>()) {
      ++rules;
      EXPECT_TRUE(covered.contains(name.getStringRef().str())) << name.getStringRef().str();
    }
  EXPECT_GT(rules, 0);
}

TEST(Gradient, PaddingRowGetsNone) {
  Bench t;
  auto lookup = t.b.gather(t.any({3, 1}), t.list({1, 2, 1, 2}), 0).getDefiningOp<GatherOp>();
  lookup.setPaddingIndex(1);
  t.b.create<OutputOp>(kLossSumOutput, t.b.sumTo(lookup, {}));
  ASSERT_TRUE(t.runPasses("neb-differentiate"));
  expectGradients(t, {{"w0", {0, 0, 2}}});
}

} // namespace
} // namespace neb
