#include "test/unit/passes/Workbench.h"

using namespace mlir;

namespace neb {

TEST(HoistSlices, ABlockUnderAClassifierKeepsItsValues) {
  Workbench t(GraphMode::Train, 2);
  Builder &b = t.b;
  Type real = t.ops.getF32Type();
  auto weight = [&](ArrayRef<int64_t> shape) { return t.weight(shape, real, -1, 1); };
  Value x = t.input(InputRole::Data, "x", t.draw(RankedTensorType::get({2, 5, 6}, real), -1, 1));
  Value keys = t.constant({2}, t.ops.getI32Type(), 0, 1000);
  auto heads = [&] {
    return b.transpose(b.reshape(b.matmul(x, weight({6, 6})), {2, 5, 2, 3}), {0, 2, 1, 3});
  };
  Value query = heads(), bias = b.broadcast(weight({2, 1, 5, 5}), {2, 2, 5, 5});
  Value attention = b.create<AttentionOp>(query.getType(), Type(), query, heads(), heads(), bias,
                                          keys, 0.5, false, 0.3, 1)
                        .getResult();
  Value y = b.matmul(b.reshape(b.transpose(attention, {0, 2, 1, 3}), {2, 5, 6}), weight({6, 6}));
  y = b.add(b.create<DropoutOp>(b.add(y, weight({6})), keys, 0.3, 2), x);
  y = b.create<LayerNormOp>(y, weight({6}), weight({6}), 1e-5);
  b.create<OutputOp>("y", b.sliceAxis(b.add(b.create<GeluOp>(b.mul(y, 2)), y), 1, 0, 1));

  std::vector<double> expected = t.run().at("y").reals;
  ASSERT_TRUE(t.runPasses("neb-hoist-slices"));
  EXPECT_EQ(t.run().at("y").reals, expected);
  EXPECT_EQ(formatShape(shapeOf(attention)), "[2, 2, 1, 3]");
}

} // namespace neb
