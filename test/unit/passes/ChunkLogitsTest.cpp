#include "test/unit/passes/Workbench.h"

using namespace mlir;

namespace neb {
namespace {

struct Form {
  bool transposed;
  bool biased;
  double lowestLabel; ///< Those below zero are ignored.
  bool squared; ///< Then the gradient needs the loss, and the chunks must stay where they are.
};

constexpr int64_t kRows = 3, kLength = 171, kClasses = 1024;

/// The outputs and the variables after one run.
NamedTensors runHead(GraphMode mode, Form form, llvm::StringRef pipeline, size_t chunks) {
  Workbench t(mode, kRows, "neb.device @a data = owner  neb.route through [@a]");
  Builder &b = t.b;
  Type real = t.ops.getF64Type();
  Value weight = t.weight(form.transposed ? Shape{kClasses, 2} : Shape{2, kClasses}, real, -1, 1);
  Value logits =
      b.matmul(t.weight({kRows, kLength, 2}, real, -1, 1), weight, false, form.transposed);
  if (form.biased)
    logits = b.add(t.weight({kClasses}, real, -1, 1), logits);
  auto positions = RankedTensorType::get({kRows, kLength}, t.ops.getI64Type());
  double highest = form.lowestLabel < -1e6 ? -1 : kClasses;
  Value labels = t.input(InputRole::Data, "labels", t.draw(positions, form.lowestLabel, highest));
  Value losses = b.create<CrossEntropyOp>(positions.clone(real), logits, labels);
  losses = b.mul(losses, form.squared ? losses : t.constant({kRows, kLength}, real, 0, 1));
  b.create<OutputOp>("loss_sum", b.sumTo(losses, {}));
  if (mode == GraphMode::Eval)
    b.create<OutputOp>("classes", b.convert(b.argmax(logits, -1), real));

  EXPECT_TRUE(t.runPasses(pipeline));
  EXPECT_EQ(llvm::range_size(t.graph.getOps<CrossEntropyOp>()), chunks);
  NamedTensors results = t.run();
  results.insert(t.interpreter.variables.begin(), t.interpreter.variables.end());
  // Types belong to the context, which ends here; only the numbers are read later.
  return results;
}

void expectSame(GraphMode mode, Form form) {
  NamedTensors whole = runHead(mode, form, "neb-differentiate", 1);
  NamedTensors chunked = runHead(mode, form, "neb-chunk-logits,neb-differentiate", 2);
  ASSERT_EQ(chunked.size(), whole.size());
  for (const auto &[name, expected] : whole)
    for (auto [actual, wanted] : llvm::zip_equal(chunked.at(name).reals, expected.reals))
      ASSERT_NEAR(actual, wanted, 1e-9) << name;
}

TEST(ChunkLogits, KeepsTheLossAndItsGradients) {
  expectSame(GraphMode::Train, {.transposed = true, .biased = true, .lowestLabel = -2000});
  expectSame(GraphMode::Train, {.lowestLabel = 0, .squared = true});
  expectSame(GraphMode::Train, {.lowestLabel = -1e7});
}

TEST(ChunkLogits, KeepsThePredictions) {
  expectSame(GraphMode::Eval, {.transposed = true, .biased = true, .lowestLabel = -100});
}

} // namespace
} // namespace neb
