// The CUDA backend's compiler and runtime together, on the test double.
#include "runtime/device/Device.h"
#include "backends/cuda/Program.h"
#include "support/Files.h"
#include "test/conformance/Suite.h"
#include "test/cuda/double/Card.h"

#include <gmock/gmock.h>
#include <llvm/ADT/StringExtras.h>

#include <barrier>
#include <cmath>
#include <random>
#include <thread>

namespace neb::conformance {
namespace {

using mlir::Value;
using mlir::ValueRange;
using testing::HasSubstr;
using Values = llvm::SmallVector<Value>;
using Floats = std::vector<float>;

const DeviceTarget kHopper = {.backend = "cuda", .variant = "sm_90"};

template <typename T>
std::string errorOf(const Result<T> &result) {
  return result ? "" : result.error().message;
}

Value attend(Builder &b, ValueRange x) {
  return b
      .create<AttentionOp>(x[0].getType(), mlir::Type(), x[0], x[0], x[0], Value(), Value(), 0.25,
                           false)
      .getResult();
}

class Conformance : public testing::TestWithParam<std::string> {};

TEST_P(Conformance, MatchesTheInterpreter) {
  Suite suite;
  suite.addGroup(GetParam());
  EXPECT_EQ(errorOf(suite.check(kHopper)), "");
}

INSTANTIATE_TEST_SUITE_P(Cuda, Conformance, testing::ValuesIn(groupNames()), [](const auto &info) {
  std::string name = info.param;
  std::ranges::replace_if(name, std::not_fn(llvm::isAlnum), '_');
  return name;
});

class Cuda : public testing::Test {
protected:
  void TearDown() override {
    for (const std::string &name : settings)
      unsetenv(name.c_str());
  }

  void set(const std::string &name, int64_t value) {
    setenv(settings.emplace_back("NEBULA_DOUBLE_" + name).c_str(), std::to_string(value).c_str(),
           1);
  }

  mlir::Type floats(llvm::ArrayRef<int64_t> shape) {
    return mlir::RankedTensorType::get(shape, mlir::Float32Type::get(&suite.context));
  }

  Case &add(mlir::TypeRange types, llvm::function_ref<Value(Builder &, ValueRange)> build) {
    return suite.add(fmt::format("case{}", suite.cases.size()), types,
                     [&](Builder &b, ValueRange x) { return Values{build(b, x)}; });
  }

  Case &addSoftmax(llvm::ArrayRef<int64_t> shape) {
    return add(floats(shape), [](Builder &b, ValueRange x) { return b.create<SoftmaxOp>(x[0]); });
  }

  Result<CompiledProgram> compile(const DeviceTarget &target = kHopper) {
    return compileStages(
        target, llvm::map_to_vector(suite.cases, [](const Case &test) { return test.stage; }),
        folder.path);
  }

  cuda::format::Program program() {
    cuda::format::Program read;
    EXPECT_TRUE(read.ParseFromString(readFile(folder.path / cuda::kProgramFile).value()));
    return read;
  }

  Result<std::unique_ptr<Device>> open(int rank = 0) {
    return openDevice("cuda", {.programFolder = folder.path, .localRank = rank});
  }

  static std::unique_ptr<Allocation> place(Device &device, const Floats &values) {
    auto memory = device.allocate(values.size() * sizeof(float)).value();
    EXPECT_TRUE(device.upload(std::as_bytes(std::span(values)), memory->address()));
    return memory;
  }

  static Floats fetch(Device &device, DeviceAddress start, size_t count) {
    Floats values(count, NAN);
    EXPECT_TRUE(device.download(start, std::as_writable_bytes(std::span(values))));
    return values;
  }

  Suite suite;
  TemporaryFolder folder;
  std::vector<std::string> settings;
};

/// Each way of giving rows to threads, at sizes round the limits of warps, blocks and registers.
TEST_F(Cuda, RandomSizesMatchTheInterpreter) {
  constexpr int64_t kLimits[] = {4, 32, 128, 256, 1024, 4096};
  for (int64_t limit : kLimits) {
    std::mt19937 random(limit);
    for (int64_t beyond : {0, 4, static_cast<int>(random() % 3) + 1}) {
      int64_t columns = limit + beyond, rows = 2 + random() % (3 + 8192 / columns);
      Case &test = add({floats({rows, columns}), floats({rows, 1})}, [](Builder &b, ValueRange x) {
        Value centered = b.sub(x[0], b.reduce(ReduceKind::Max, x[0], 1));
        b.add(b.sum(centered, 1), x[1]);
        b.sum(centered, 0);
        b.reduce(ReduceKind::Min, x[0], 0);
        return centered;
      });
      test.draws.assign(2, {.range = std::pair(-9, 9), .step = 1});
      test.tolerance = 0;
    }
  }
  EXPECT_EQ(errorOf(suite.check(kHopper)), "");
}

/// Over the whole range of f32, where the conformance sweeps have a few edges.
TEST_F(Cuda, OwnFunctionsAreGoodToTheLastPlace) {
  mlir::Type type = floats({4000});
  Case &test = add({type, type, type}, [](Builder &b, ValueRange x) {
    // Exact on both sides, since the powers of two are.
    Value size = b.binary(BinaryKind::Pow, b.splatLike(x[0], 2), x[0]);
    Value wide = b.mul(size, x[1]);
    b.unary(UnaryKind::Sin, wide);
    b.unary(UnaryKind::Cos, wide);
    b.binary(BinaryKind::Pow, b.unary(UnaryKind::Abs, x[1]), x[2]);
    return b.binary(BinaryKind::Rem, wide, x[2]);
  });
  test.draws = {{.range = std::pair(-100, 120), .step = 1}, {}, {.range = std::pair(-9, 9)}};
  test.tolerance = 6e-8;
  EXPECT_EQ(errorOf(suite.check(kHopper)), "");
}

TEST_F(Cuda, Tf32RoundsProductsButNoOuterProduct) {
  auto square = [](Builder &b, ValueRange x) { return b.matmul(x[0], x[0], false, true); };
  add(floats({20, 30}), square);
  add(floats({20, 1}), square);
  add(floats({1, 2, 20, 16}), attend);
  DeviceTarget target = kHopper;
  target.precision = Precision::Tf32;
  EXPECT_THAT(errorOf(suite.check(target)),
              testing::AllOf(HasSubstr("case0:"), Not(HasSubstr("case1:")), HasSubstr("case2:")));
  suite.cases[0].tolerance = suite.cases[2].tolerance = 1e-2;
  EXPECT_EQ(errorOf(suite.check(target)), "");
}

TEST_F(Cuda, BucketsShareKernels) {
  for (int64_t length : {16, 100}) {
    addSoftmax({2, length, 64});
    add(floats({length, 8}), [](Builder &b, ValueRange x) { return b.mul(x[0], x[0]); });
    add(floats({2, 3, length, 16}), attend);
  }
  ASSERT_TRUE(compile());
  EXPECT_EQ(program().kernels_size(), 3);
  EXPECT_EQ(program().scratch_bytes() + program().workspace_bytes(), 0U);
  EXPECT_THAT(readFile(folder.path / cuda::kPtxFile).value(), HasSubstr("ld.global.v4"));
}

TEST_F(Cuda, RefusesHeadsTooWideForSharedMemory) {
  mlir::Type type = floats({1, 1, 4, 528});
  add(type, [&](Builder &b, ValueRange x) {
    return b
        .create<AttentionGradOp>(type, type, type, mlir::Type(), x[0], x[0], x[0], x[0], Value(),
                                 Value(), Value(), Value(), Value(), 0.01, false)
        .getResult(0);
  });
  EXPECT_THAT(errorOf(compile()), HasSubstr("attention_grad 1x4x4x528: heads this wide"));
}

TEST_F(Cuda, AGraphServesOnlyItsOwnAddresses) {
  add(floats({1}), [](Builder &b, ValueRange x) { return b.add(x[0], 1); });
  ASSERT_TRUE(compile());
  std::unique_ptr<Device> device = open().value();
  std::unique_ptr<Allocation> memory[] = {place(*device, {0}), place(*device, {0})};
  for (int run = 0; run < 10; ++run) {
    DeviceAddress from = memory[run % 2]->address(), to = memory[1 - run % 2]->address();
    ASSERT_TRUE(device->run(0, {{&from, 1}, {&to, 1}}));
  }
  EXPECT_EQ(fetch(*device, memory[0]->address(), 1), Floats{10});
  EXPECT_EQ(fake::card().counts["graphs"], 2);
  EXPECT_EQ(fake::card().counts["graph_launches"], 8);
}

TEST_F(Cuda, AProfileNamesEachStep) {
  addSoftmax({2, 16});
  ASSERT_TRUE(compile());
  std::vector<std::string> names;
  auto observe = [&](std::string_view name, auto, auto) { names.emplace_back(name); };
  auto device = openDevice("cuda", {.programFolder = folder.path, .observeOp = observe}).value();
  std::unique_ptr<Allocation> memory = device->allocate(256).value();
  DeviceAddress from = memory->address(), to = from + 128;
  ASSERT_TRUE(device->run(0, {{&from, 1}, {&to, 1}}));
  EXPECT_THAT(names, testing::ElementsAre("softmax 2x16"));
}

TEST_F(Cuda, CopiesLongerThanTheStagingBufferArriveFromAnyThread) {
  ASSERT_TRUE(compile());
  std::unique_ptr<Device> device = open().value();
  auto roundTrip = [&](float first) {
    Floats values(2'500'001);
    std::iota(values.begin(), values.end(), first);
    EXPECT_TRUE(fetch(*device, place(*device, values)->address(), values.size()) == values);
  };
  std::jthread other(roundTrip, 7);
  roundTrip(0);
  EXPECT_EQ(fetch(*device, device->allocate(8).value()->address(), 2), Floats(2, 0));
}

TEST_F(Cuda, ReportsAnSvdThatIsNotFiniteAndGoesOn) {
  add(floats({2, 4, 4}), [&](Builder &b, ValueRange x) {
    return b.create<SvdOp>(floats({2, 4, 2}), floats({2, 2}), floats({2, 2, 4}), x[0]).getResult(0);
  });
  ASSERT_TRUE(compile());
  std::unique_ptr<Device> device = open().value();
  std::unique_ptr<Allocation> memory = device->allocate(3 * kTensorAlignment).value();
  DeviceAddress start = memory->address();
  DeviceAddress results[] = {start, start + kTensorAlignment, start + 2 * kTensorAlignment};
  auto factor = [&](float value) {
    std::unique_ptr<Allocation> input = place(*device, Floats(32, value));
    DeviceAddress address = input->address();
    return errorOf(device->run(0, {{&address, 1}, results}));
  };
  EXPECT_THAT(factor(INFINITY), HasSubstr("not finite"));
  EXPECT_THAT(factor(NAN), HasSubstr("not finite"));
  EXPECT_EQ(factor(3e38F), "");
}

class Replicas : public Cuda {
protected:
  /// Runs `body` in a thread for each of two replicas.
  void
  onEach(const std::function<void(int, Device &, Result<std::unique_ptr<CardCollectives>>)> &body) {
    ASSERT_TRUE(compile());
    std::vector<std::byte> shared;
    std::barrier meeting(2);
    std::unique_ptr<Device> devices[] = {open(0).value(), open(1).value()};
    auto run = [&](int replica) {
      auto broadcast = [&](std::span<std::byte> bytes) {
        if (replica == 0)
          shared.assign(bytes.begin(), bytes.end());
        meeting.arrive_and_wait();
        std::ranges::copy(shared, bytes.begin());
        return Status();
      };
      body(replica, *devices[replica], devices[replica]->join({replica, 2, broadcast}));
    };
    std::jthread first(run, 0), second(run, 1);
  }
};

TEST_F(Replicas, SumAndGatherByNccl) {
  set("CARDS", 2);
  onEach([](int replica, Device &device, Result<std::unique_ptr<CardCollectives>> collectives) {
    ASSERT_EQ(errorOf(collectives), "");
    float own = replica == 0 ? 1 : 10;
    std::unique_ptr<Allocation> memory = place(device, {own, 2 * own, 3 * own, 4 * own, 5 * own});
    DeviceAddress start = memory->address();
    ASSERT_TRUE((*collectives)->allReduce({{{start, 4}, {start + 4, 8}}}));
    ASSERT_TRUE((*collectives)->allGather({{{start + 12, 8}}}));
    EXPECT_EQ(fetch(device, start, 5), (Floats{11, 22, 33, 4, 50}));
    memory = place(device, {own});
    ASSERT_TRUE((*collectives)->broadcast({{{memory->address(), 4}}}));
    EXPECT_EQ(fetch(device, memory->address(), 1), Floats{1});
  });
}

TEST_F(Replicas, CannotShareACard) {
  onEach([](int, Device &, const Result<std::unique_ptr<CardCollectives>> &collectives) {
    EXPECT_THAT(errorOf(collectives), HasSubstr("each rank needs a GPU of its own"));
  });
}

TEST_F(Replicas, NoticeAFailureOrASilenceWhileWaiting) {
  set("CARDS", 2);
  setenv(settings.emplace_back("NEBULA_NCCL_TIMEOUT").c_str(), "1s", 1);
  for (auto [setting, words] : {std::pair("NCCL_ERROR", "NCCL failed"),
                                {"STALLS", "did not hear from the other ranks within 1"}}) {
    std::barrier joined(2, [&]() noexcept { set(setting, 6); });
    onEach([&](int, Device &device, Result<std::unique_ptr<CardCollectives>> collectives) {
      std::unique_ptr<Allocation> memory = place(device, {1});
      auto reduce = [&] {
        return errorOf(collectives.value()->allReduce({{{memory->address(), 4}}}));
      };
      joined.arrive_and_wait();
      EXPECT_THAT(reduce(), HasSubstr(words));
      EXPECT_THAT(reduce(), HasSubstr("NCCL has failed before"));
    });
    set(setting, 0);
  }
}

TEST_F(Replicas, GiveUpJoiningAtTheDeadline) {
  set("CARDS", 2);
  set("NCCL_ERROR", cuda::api::kNcclInProgress);
  setenv(settings.emplace_back("NEBULA_NCCL_TIMEOUT").c_str(), "50ms", 1);
  onEach([](int, Device &, const Result<std::unique_ptr<CardCollectives>> &collectives) {
    EXPECT_THAT(errorOf(collectives), HasSubstr("did not join the other ranks"));
  });
}

TEST_F(Replicas, RunEachCollectiveAsTheyJoin) {
  set("CARDS", 2);
  onEach([](int, Device &, const Result<std::unique_ptr<CardCollectives>> &) {
    std::lock_guard lock(fake::card().mutex);
    for (const char *kind : {"all_reduces", "all_gathers", "broadcast_bytes"})
      EXPECT_GT(fake::card().counts[kind], 0) << kind;
  });
}

class Dnn : public Cuda {
protected:
  std::string warningsAtStart() {
    std::string said;
    auto warn = [&](std::string_view text) { said += text; };
    EXPECT_EQ(errorOf(openDevice("cuda", {.programFolder = folder.path, .warn = warn})), "");
    return said;
  }

  void SetUp() override { suite.addGroup("rounded"); }
};

/// The case has two rows of four heads, of which each two share their keys.
TEST_F(Dnn, TakesHeadsInGroupsThatFitItsWorkspace) {
  for (auto [heads, calls] : {std::pair(8, 1), {4, 2}, {3, 4}, {1, 8}}) {
    std::string tuning = fmt::format("score_bytes={}", heads * 2 * 128 * 128);
    setenv(settings.emplace_back("NEBULA_CUDA_TUNING").c_str(), tuning.c_str(), 1);
    EXPECT_EQ(errorOf(suite.check(kHopper)), "") << tuning;
    ASSERT_TRUE(compile());
    cuda::format::Program compiled = program();
    const auto &gradient = compiled.stages(2).steps(1).commands(0).choice();
    EXPECT_EQ(std::ranges::count_if(gradient.by_cudnn(), &cuda::format::Command::has_attention),
              calls);
  }
}

TEST_F(Dnn, OurKernelsRunWhatItRefuses) {
  ASSERT_TRUE(compile());
  EXPECT_EQ(warningsAtStart(), "");
  set("DNN_REFUSES", 1);
  EXPECT_THAT(warningsAtStart(), HasSubstr("cuDNN refuses attention"));
  EXPECT_EQ(errorOf(suite.check(kHopper)), "");
  // An old cuDNN is passed over. If this machine has a real one, that finds no card.
  set("DNN_REFUSES", 0);
  set("DNN_VERSION", 90100);
  EXPECT_THAT(warningsAtStart(), testing::AnyOf(HasSubstr("install 9.10.2 or later"),
                                                HasSubstr("cuDNN does not start")));
}

TEST_F(Dnn, AWrongResultStopsTheStart) {
  ASSERT_TRUE(compile());
  set("DNN_ERRS", 1);
  EXPECT_THAT(errorOf(open()), HasSubstr("cuDNN and Nebula's own kernel differ"));
  setenv(settings.emplace_back("NEBULA_ATTENTION").c_str(), "own", 1);
  EXPECT_EQ(warningsAtStart(), "");
}

TEST_F(Dnn, ProductsWriteBf16InAlignedCalls) {
  ASSERT_TRUE(compile());
  cuda::format::Program compiled = program();
  ASSERT_EQ(compiled.stages(0).steps_size(), 2);
  for (const auto &step : compiled.stages(0).steps())
    EXPECT_TRUE(step.commands(0).gemm().rounds_result());
  int large = 0;
  for (const auto &step : compiled.stages(1).steps())
    for (const auto &command : step.commands())
      if (const auto &gemm = command.gemm(); command.has_gemm()) {
        large += std::max({gemm.m(), gemm.n(), gemm.k()}) == 1024;
        for (const auto &matrices : {gemm.a(), gemm.b(), gemm.c()})
          EXPECT_EQ(matrices.leading() % 8 + matrices.start().offset() % 16, 0) << step.label();
      }
  EXPECT_EQ(large, 3);
}

TEST_F(Cuda, AKernelCountsTheBytesThatItMoves) {
  auto scale = [](Builder &b, ValueRange x) { return b.mul(x[0], x[1]); };
  add({floats({10, 64}), floats({1, 64})}, scale);
  addSoftmax({3, 10'000}); // Too long for the registers, and so read twice.
  ASSERT_TRUE(compile());
  auto movedBy = [&](int stage) {
    return program().stages(stage).steps(0).commands(0).launch().moved_bytes();
  };
  EXPECT_EQ(movedBy(0), 4U * (2 * 10 + 1) * 64);
  EXPECT_EQ(movedBy(1), 4U * 3 * 30'000);
}

TEST_F(Cuda, RanksTakeCardsInTurnAndKnowTheirMemory) {
  set("CARDS", 4);
  ASSERT_TRUE(compile());
  set("MEMORY", 1 << 30);
  std::unique_ptr<Device> device = open(6).value();
  EXPECT_EQ(device->memoryBytes(), (1 << 30) - cuda::Arena(program()).bytes);
  EXPECT_EQ(fake::card().counts["card"], 2);
  std::ignore = device->allocate(1 << 20);
  EXPECT_EQ(device->peakMemoryBytes(), (1 << 20) + cuda::Arena(program()).bytes);
}

TEST_F(Cuda, NamesWhatTheMachineLacks) {
  addSoftmax({2, 16});
  ASSERT_TRUE(compile());
  auto refusalWith = [&](const std::string &name, int64_t value) {
    set(name, value);
    std::string message = errorOf(open());
    TearDown();
    return message;
  };
  EXPECT_THAT(refusalWith("DRIVER", 11040),
              HasSubstr("supports CUDA 11.4, but this bundle needs 12.0"));
  EXPECT_EQ(refusalWith("DRIVER", 12000), "");
  EXPECT_THAT(refusalWith("CARDS", 0), HasSubstr("finds no GPU"));
  EXPECT_THAT(refusalWith("CAPABILITY", 87), HasSubstr("`arch = \"sm_86\"`"));
  EXPECT_THAT(refusalWith("CAPABILITY", 75), HasSubstr("sm_80 (Ampere) or later"));
  EXPECT_EQ(refusalWith("CAPABILITY", 120), "");
  EXPECT_THAT(refusalWith("MEMORY", 1 << 20), HasSubstr("too little memory on the GPU"));
}

TEST_F(Cuda, RefusesADamagedProgram) {
  addSoftmax({2, 16});
  ASSERT_TRUE(compile());
  auto refusalOf = [&](const cuda::format::Program &changed) {
    EXPECT_TRUE(writeFile(folder.path / cuda::kProgramFile, changed.SerializeAsString()));
    return errorOf(open());
  };
  cuda::format::Program sound = program(), later = sound, stray = sound;
  later.set_version(cuda::kProgramVersion + 1);
  EXPECT_THAT(refusalOf(later), HasSubstr("compile the bundle again"));
  stray.mutable_stages(0)->set_results(0);
  EXPECT_THAT(refusalOf(stray), HasSubstr("program.pb is damaged"));
  std::filesystem::resize_file(folder.path / cuda::kPtxFile, 100);
  EXPECT_THAT(refusalOf(sound), HasSubstr("kernels.ptx is damaged"));
}

TEST_F(Cuda, NamesTheArchsThatExist) {
  EXPECT_THAT(errorOf(checkTarget({.backend = "cuda", .variant = "sm_70"})),
              HasSubstr("sm_80, sm_86"));
}

} // namespace
} // namespace neb::conformance
