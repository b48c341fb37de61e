// The NPU backend through OpenVINO's CPU device: every group of cases, and how it divides stages.
#include "backends/npu/Program.h"
#include "backends/npu/runtime/LossScale.h"
#include "runtime/device/Device.h"
#include "support/Files.h"
#include "test/conformance/Suite.h"

#include <gmock/gmock.h>

#include <cmath>

namespace neb::conformance {
namespace {

using mlir::Value;
using mlir::ValueRange;
using testing::ElementsAre;
using testing::HasSubstr;
using Values = llvm::SmallVector<Value>;

DeviceTarget npuTarget(const char *name) { return {.backend = "npu", .variant = name}; }

class NpuProgram : public testing::Test {
protected:
  mlir::Type floats(llvm::ArrayRef<int64_t> shape) {
    return mlir::RankedTensorType::get(shape, mlir::Float32Type::get(&suite.context));
  }

  /// For each stage, an H for each part on the host and a G for each graph.
  std::vector<std::string> compile(const char *target = "CPU") {
    EXPECT_TRUE(suite.writeProgram(npuTarget(target), folder.path));
    EXPECT_TRUE(program.ParseFromString(readFile(folder.path / npu::kProgramFile).value()));
    std::vector<std::string> stages;
    for (const npu::format::Stage &stage : program.stages()) {
      stages.emplace_back();
      for (const npu::format::Part &part : stage.parts())
        stages.back() += part.on_host() ? 'H' : 'G';
    }
    return stages;
  }

  std::string refusal() {
    auto device = openDevice("npu", {folder.path, 1});
    return device ? "" : device.error().message;
  }

  Suite suite;
  TemporaryFolder folder;
  npu::format::Program program;
};

class WithOpenVino : public NpuProgram {
protected:
  void SetUp() override {
    setenv("NEBULA_OPENVINO", NEB_PYTHON_FOLDER, /*overwrite=*/0);
    compile();
    if (std::string message = refusal(); message.find("needs OpenVINO") != std::string::npos)
      GTEST_SKIP() << message;
  }
};

class NpuGroup : public WithOpenVino, public testing::WithParamInterface<std::string> {};

TEST_P(NpuGroup, MatchesTheInterpreter) {
  suite.addGroup(GetParam());
  bool hasFp16 =
      llvm::any_of(suite.cases, [](Case &test) { return test.fp16Tolerance.has_value(); });
  for (const char *target : {"CPU", "CPU-fp16"}) {
    Status status = suite.check(npuTarget(target));
    EXPECT_TRUE(status) << status.error().message;
    if (!hasFp16)
      break;
  }
}

/// Random graphs are slow to compile, so one batch runs unless more are asked for.
std::vector<std::string> chosenGroups() {
  std::vector<std::string> names = groupNames();
  if (!std::getenv("NEBULA_RANDOM_GRAPHS"))
    std::erase_if(names,
                  [](auto &name) { return name.starts_with("random_") && name != "random_0"; });
  return names;
}

INSTANTIATE_TEST_SUITE_P(All, NpuGroup, testing::ValuesIn(chosenGroups()),
                         [](const auto &info) { return info.param; });

TEST_F(WithOpenVino, TinyGradientsNeedTheLossScale) {
  suite.addGroup("fp16");
  suite.module->walk([](mlir::Operation *op) { op->removeAttr(kSeedAttr); });
  Status status = suite.check(npuTarget("CPU-fp16"));
  ASSERT_FALSE(status);
  EXPECT_THAT(status.error().message, HasSubstr("tiny_gradients: in result 0"));
  EXPECT_THAT(status.error().message, HasSubstr("overflowing_gradients: an activation"));
}

/// Each case gets matrices of ones, and ends within fp16's range.
class Saturation : public WithOpenVino {
protected:
  std::string faultOf(llvm::function_ref<Value(Builder &, Value)> build,
                      const char *target = "CPU-fp16") {
    Suite own;
    auto square = mlir::RankedTensorType::get({4, 4}, mlir::Float32Type::get(&own.context));
    Case &test =
        own.add("case", square, [&](Builder &b, ValueRange x) { return Values{build(b, x[0])}; });
    test.draws[0].range = {1, 1};
    test.fp16Tolerance = 1e-2;
    Status status = own.check(npuTarget(target));
    return status ? "" : status.error().message;
  }
};

TEST_F(Saturation, StopsAStageThoughNoResultShowsIt) {
  for (double sign : {1, -1}) {
    auto hidden = [&](Builder &b, Value x) {
      return b.mul(b.matmul(b.mul(x, 200), b.mul(x, sign * 200)), 1e-3);
    };
    EXPECT_THAT(faultOf(hidden), HasSubstr("beyond 65504"));
    EXPECT_EQ(faultOf(hidden, "CPU"), "");
    auto scores = [&](Builder &b, Value x) -> Value {
      return b.create<SoftmaxOp>(b.matmul(b.mul(x, 200), b.mul(x, sign * 200)));
    };
    EXPECT_THAT(faultOf(scores), HasSubstr("beyond 65504"));
  }
  EXPECT_THAT(faultOf([](Builder &b, Value x) { return b.div(b.mul(x, 100), 1e6); }),
              HasSubstr("beyond 65504"));
}

TEST_F(Saturation, SparesMasksAndWhatIsNotChosen) {
  auto masked = [](Builder &b, Value x) -> Value {
    Value open = b.pad(b.slice(x, {0, 0}, {4, 2}), {0, 0}, {4, 4});
    return b.create<SoftmaxOp>(b.add(b.matmul(x, x), b.mul(b.sub(1, open), -3e38)));
  };
  EXPECT_EQ(faultOf(masked), "");
  auto guarded = [](Builder &b, Value x) {
    Value zero = b.sub(x, 1);
    return b.select(b.compare(Predicate::Eq, zero, 0), x, b.div(x, zero));
  };
  EXPECT_EQ(faultOf(guarded), "");
}

TEST_F(Saturation, InsideABackwardGraphLowersTheLossScale) {
  auto backward = [](Builder &b, Value x) {
    Value seed = b.splatLike(x, 1);
    seed.getDefiningOp()->setAttr(kSeedAttr, b.ops.getUnitAttr());
    return b.mul(b.matmul(b.mul(x, seed), b.mul(x, 1024)), 1.0 / 1024);
  };
  EXPECT_EQ(faultOf(backward), "");
}

TEST_F(WithOpenVino, AnAbsentNpuIsNotReplaced) {
  compile("NPU.99");
  EXPECT_THAT(refusal(), HasSubstr("no OpenVINO device \"NPU.99\""));
}

TEST_F(WithOpenVino, RefusesAGraphThatWasCutShort) {
  suite.addGroup("fp16");
  compile();
  std::filesystem::resize_file(folder.path / npu::graphFile(0), 100);
  EXPECT_THAT(refusal(), HasSubstr("graph0.onnx is damaged"));
}

TEST_F(NpuProgram, RefusesAProgramThatLeavesItsMemory) {
  suite.addGroup("fp16");
  compile();
  program.set_scratch_bytes(1);
  ASSERT_TRUE(writeFile(folder.path / npu::kProgramFile, program.SerializeAsString()));
  EXPECT_THAT(refusal(), HasSubstr("npu.pb is damaged"));
}

TEST_F(NpuProgram, RefusesTargetsThatChooseADeviceThemselves) {
  EXPECT_THAT(checkTarget(npuTarget("AUTO")).error().message, HasSubstr("choose \"NPU\""));
}

TEST_F(NpuProgram, TheCpuRunsTheSameGraphs) {
  suite.addGroup("fp16");
  compile("NPU");
  auto graphs = llvm::to_vector_of<std::string>(program.graphs());
  EXPECT_THAT(compile("CPU"), ElementsAre("HG", "G", "HG", "HG", "HG"));
  EXPECT_THAT(program.graphs(), testing::ElementsAreArray(graphs));
}

TEST_F(NpuProgram, OnlyAProductEarnsASecondGraph) {
  mlir::Type square = floats({4, 4});
  for (bool endsInProduct : {false, true}) {
    suite.add(endsInProduct ? "product" : "sum", square, [&](Builder &b, ValueRange x) {
      Value rows = b.gather(b.matmul(x[0], x[0]), b.iota({4}, b.ops.getI32Type(), 0), 0);
      return Values{endsInProduct ? b.matmul(rows, x[0]) : b.add(rows, x[0])};
    });
  }
  EXPECT_THAT(compile(), ElementsAre("GH", "HGHG"));
}

TEST_F(NpuProgram, TheHostDoesWhatIsNotLinearInAGradient) {
  suite.add("square", floats({4, 4}), [&](Builder &b, ValueRange x) {
    Value seed = b.splatLike(x[0], 1);
    seed.getDefiningOp()->setAttr(kSeedAttr, b.ops.getUnitAttr());
    Value gradient = b.matmul(seed, x[0]);
    return Values{b.mul(gradient, gradient)};
  });
  EXPECT_THAT(compile(), ElementsAre("HGH"));
}

TEST_F(NpuProgram, CodecsAndTheOptimizerAreTheHosts) {
  suite.addGroup("codecs");
  Case &update = suite.add("update", floats({4, 4}),
                           [](Builder &b, ValueRange x) { return Values{b.mul(x[0], x[0])}; });
  update.stage.setPhase(Phase::Update);
  EXPECT_EQ(compile().back(), "H");
  auto stages = llvm::map_to_vector(suite.cases, [](Case &test) { return test.stage; });
  EXPECT_THAT(listHostWork(npuTarget("NPU"), stages),
              testing::IsSupersetOf({"master weights and optimizer", "codecs", "SVD"}));
}

/// Runs `output = input * factor` in a mock of fp16's range, and returns the output and the runs.
std::pair<float, int> scaleThrough(float input, float factor, float overflow) {
  float scaled = 0, output = 0;
  int runs = 0;
  EXPECT_TRUE(npu::runScaled({{{{&input, 1}, {&scaled, 1}}}, {{&output, 1}}}, [&](bool isRepeat) {
    EXPECT_EQ(isRepeat, runs++ > 0);
    output = scaled * factor > 65504 ? overflow : scaled * factor;
    return Status();
  }));
  return {output, runs};
}

TEST(LossScale, RunsAgainOnlyAfterAnOverflow) {
  using testing::Pair;
  EXPECT_THAT(scaleThrough(3e-30F, 256, INFINITY), Pair(3e-30F * 256, 1));
  EXPECT_THAT(scaleThrough(0, 256, INFINITY), Pair(0, 1));
  for (float overflow : {INFINITY, NAN, 65504.0F})
    EXPECT_THAT(scaleThrough(3e20F, 0x1p16, overflow), Pair(3e20F * 0x1p16F, 3));
}

TEST(LossScale, PassesOnWhatNoScaleMends) {
  EXPECT_THAT(scaleThrough(INFINITY, 1, 65504), testing::Pair(INFINITY, 1));
  EXPECT_THAT(scaleThrough(NAN, 1, INFINITY), testing::Pair(testing::IsNan(), 1));
  for (float overflow : {INFINITY, 65504.0F})
    EXPECT_THAT(scaleThrough(1, INFINITY, overflow), testing::Pair(INFINITY, 6));
}

} // namespace
} // namespace neb::conformance
