// However a random model is spread over clouds, a step leaves the weights that one cloud's does.

#include "test/unit/passes/Workbench.h"

using namespace mlir;

namespace neb {
namespace {

constexpr int64_t kRows = 3, kLength = 4, kWidth = 16, kVocabulary = 7;

/// A language model with skip connections, reused weights, dropout and a mask.
void buildModel(Workbench &t) {
  Type real = t.ops.getF32Type(), integer = t.ops.getI32Type();
  auto tokens = RankedTensorType::get({kRows, kLength}, integer);
  Value ids = t.input(InputRole::Data, "ids", t.draw(tokens, 0, kVocabulary));
  Value mask = t.input(InputRole::Mask, "mask", t.draw(tokens, 0, 2));
  t.input(InputRole::Data, kLabelsInput, t.draw(tokens, -1, kVocabulary));
  Value keys = getBatchInput(t.graph, kRowKeysInput);
  t.inputs.emplace(kRowKeysInput, t.draw(keys.getType(), 0, 1000));
  t.inputs.emplace(kRowWeightsInput, t.draw(RankedTensorType::get({kRows}, real), 1, 1));

  auto pick = [&](ArrayRef<Value> values) { return values[t.random() % values.size()]; };
  auto weight = [&](ArrayRef<int64_t> shape) { return t.weight(shape, real, -0.4, 0.4); };
  Value embedding = weight({kVocabulary, kWidth});
  Value gate = t.b.unsqueeze(t.b.convert(mask, real), -1);
  // Like T5's position bias: made from a weight and the mask, and used by later layers.
  Value table = t.b.add(t.b.unary(UnaryKind::Tanh, weight({kLength, kWidth})), gate);
  SmallVector<Value> states = {t.b.gather(embedding, ids, 0)}, matrices;
  for (int layer = 0; layer < 8; ++layer) {
    bool reuses = layer > 0 && t.random() % 6 == 0;
    matrices.push_back(reuses ? matrices.back() : weight({kWidth, kWidth}));
    Value x = t.b.add(t.b.matmul(states.back(), matrices.back()), weight({kWidth}));
    x = t.b.create<DropoutOp>(t.b.create<GeluOp>(x), keys, 0.2, layer);
    states.push_back(t.b.add(t.b.add(x, pick(states)), pick({table, gate, states.back()})));
  }
  Value head = t.random() % 2 ? embedding : weight({kVocabulary, kWidth});
  t.b.create<OutputOp>("logits", t.b.matmul(states.back(), t.b.transpose(head, {1, 0})));
}

/// Two to four clouds in a chain, a star or a mesh, of which some share the data.
constexpr const char *kThreeDevices = R"(
  neb.device @c0 data = owner
  neb.device @c0.1 data = shared {cloud = @c0}
  neb.device @c0.2 data = shared {cloud = @c0}
  neb.link @c0, @c0
)";

std::string randomClouds(std::mt19937 &random) {
  unsigned count = 2 + random() % 3, topology = random() % 3;
  std::string text = "neb.device @c0 data = owner\n";
  for (unsigned i = 1; i < count; ++i) {
    text += fmt::format("neb.device @c{} data = {}\n", i, random() % 2 ? "shared" : "none");
    for (unsigned j = 0; j < i; ++j)
      if (topology == 0 ? j + 1 == i : topology == 1 ? j == 0 : true)
        text += fmt::format("neb.link @c{}, @c{}\n", j, i);
  }
  return text;
}

NamedTensors trainOneStep(const std::string &clouds, unsigned seed) {
  Workbench t(GraphMode::Forward, kRows, clouds + "neb.loss cross_entropy\nneb.optimizer sgd",
              seed);
  buildModel(t);
  NamedTensors results = t.interpreter.variables;
  if (!t.runPasses("neb-pipeline"))
    return {};
  auto scalar = RankedTensorType::get({}, t.ops.getF32Type());
  for (const char *setting : {"learning_rate", "clip_norm", "step"})
    t.inputs.emplace(setting, t.draw(scalar, 1, 1));
  t.run("model.train");
  NamedTensors update = t.run("update");
  for (auto &[name, value] : results)
    value = t.interpreter.variables.at(name);
  results.merge(update);
  results.merge(t.run("model.eval"));
  return results;
}

void expectSameStep(const std::string &clouds, unsigned seed) {
  SCOPED_TRACE(fmt::format("seed {}\n{}", seed, clouds));
  NamedTensors expected = trainOneStep("neb.device @c0 data = owner\n", seed);
  NamedTensors actual = trainOneStep(clouds, seed);
  ASSERT_GT(expected.at("gradient_norm").reals[0], 1) << "clipping must take part";
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto &[name, value] : expected)
    for (int64_t i = 0; i < value.size(); ++i)
      ASSERT_NEAR(actual.at(name).number(i), value.number(i),
                  1e-5 * (1 + std::abs(value.number(i))))
          << name << "[" << i << "]";
}

TEST(Partition, ChosenRoutesKeepTheStep) {
  for (unsigned seed = 0; seed < 40; ++seed) {
    std::mt19937 random(seed);
    expectSameStep(randomClouds(random), seed);
  }
}

TEST(Partition, SchedulesRecomputationAndDevicesKeepTheStep) {
  const std::array schedules{"auto", "blocking", "gpipe", "one_forward_one_backward"};
  for (unsigned seed = 0; seed < 16; ++seed) {
    std::mt19937 random(seed);
    std::string clouds = seed % 3 ? randomClouds(random) : kThreeDevices;
    expectSameStep(fmt::format("{}neb.schedule {} {{micro_batches = 4, recompute = {}}}\n", clouds,
                               schedules[seed % 4], seed >= 4),
                   seed);
  }
}

TEST(Partition, PinnedRoutesKeepTheStep) {
  const std::string clouds = "neb.device @c0 data = owner\nneb.device @c1 data = shared\n"
                             "neb.link @c0, @c1\n";
  for (unsigned seed = 0; seed < 8; ++seed) {
    // The first parts any tied weight's uses, and the second visits each cloud twice.
    expectSameStep(clouds + "neb.route through [@c0, @c1] cuts [\"w6\"]\n", seed);
    expectSameStep(
        clouds + "neb.route through [@c0, @c1, @c0, @c1] cuts [\"w3\", \"w7\", \"w11\"]\n", seed);
  }
}

} // namespace
} // namespace neb
