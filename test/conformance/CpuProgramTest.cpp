// What the CPU backend promises beyond values: shared kernels, and plain words for what it refuses.
#include "backends/cpu/Program.h"
#include "runtime/device/Device.h"
#include "support/Files.h"
#include "test/conformance/Suite.h"

#include <gmock/gmock.h>

#include <cmath>

namespace neb::conformance {
namespace {

using mlir::ValueRange;
using testing::HasSubstr;
using Values = llvm::SmallVector<mlir::Value>;

class CpuProgram : public testing::Test {
protected:
  mlir::Type floats(llvm::ArrayRef<int64_t> shape) {
    return mlir::RankedTensorType::get(shape, mlir::Float32Type::get(&suite.context));
  }

  void addSoftmax(llvm::StringRef name, mlir::Type type) {
    suite.add(name, type,
              [](Builder &b, ValueRange x) { return Values{b.create<SoftmaxOp>(x[0])}; });
  }

  Result<CompiledProgram> compile(const DeviceTarget &target = {}) {
    return compileStages(
        target, llvm::map_to_vector(suite.cases, [](const Case &test) { return test.stage; }),
        folder.path);
  }

  cpu::format::Program readProgram() {
    cpu::format::Program program;
    EXPECT_TRUE(program.ParseFromString(readFile(folder.path / cpu::kProgramFile).value()));
    return program;
  }

  std::string refusal() {
    auto device = openDevice("cpu", {folder.path, 1});
    EXPECT_TRUE(!device && device.error().status == ExitStatus::BadInput);
    return device ? "" : device.error().message;
  }

  Suite suite;
  TemporaryFolder folder;
};

TEST_F(CpuProgram, SizesShareOneKernel) {
  addSoftmax("short", floats({2, 16, 64}));
  addSoftmax("long", floats({8, 40, 128}));
  ASSERT_TRUE(compile());
  EXPECT_EQ(readProgram().functions_size(), 1);
}

TEST_F(CpuProgram, ACloudMayHaveNoStages) {
  ASSERT_TRUE(compile());
  EXPECT_TRUE(openDevice("cpu", {folder.path, 1}));
}

TEST_F(CpuProgram, RefusesAnotherProcessorsProgram) {
  bool isArm = runnableTargets().front().target == "armv8-a";
  addSoftmax("softmax", floats({2, 16}));
  ASSERT_TRUE(compile({"cpu", isArm ? "x86-64-v4" : "armv8-a"}));
  EXPECT_THAT(refusal(), HasSubstr("`target = \"" + runnableTargets().front().target + "\"`"));
}

TEST_F(CpuProgram, RefusesAnotherVersion) {
  ASSERT_TRUE(compile());
  cpu::format::Program program = readProgram();
  program.set_version(cpu::kProgramVersion + 1);
  ASSERT_TRUE(writeFile(folder.path / cpu::kProgramFile, program.SerializeAsString()));
  EXPECT_THAT(refusal(), HasSubstr("format version"));
}

TEST_F(CpuProgram, RefusesALibraryThatWasCutShort) {
  addSoftmax("softmax", floats({2, 16}));
  ASSERT_TRUE(compile());
  std::filesystem::resize_file(folder.path / cpu::kLibraryFile, 1000);
  EXPECT_THAT(refusal(), HasSubstr("is damaged"));
}

TEST_F(CpuProgram, NamesTheTargetsThatExist) {
  EXPECT_THAT(checkTarget({"cpu", "pentium"}).error().message, HasSubstr("x86-64-v3"));
}

TEST_F(CpuProgram, RefusesF64) {
  addSoftmax("wide", mlir::RankedTensorType::get({4}, mlir::Float64Type::get(&suite.context)));
  EXPECT_THAT(compile().error().message, HasSubstr("stage \"wide\" computes with f64"));
}

TEST_F(CpuProgram, ReportsAnSvdThatIsNotFinite) {
  suite.add("svd", {}, [&](Builder &b, ValueRange) {
    mlir::Value input = b.splat({1, 4, 4}, b.ops.getF32Type(), INFINITY);
    return Values{
        b.create<SvdOp>(floats({1, 4, 2}), floats({1, 2}), floats({1, 2, 4}), input).getResults()};
  });
  ASSERT_TRUE(compile());
  std::unique_ptr<Device> device = openDevice("cpu", {folder.path, 1}).value();
  std::unique_ptr<Allocation> memory = device->allocate(3 * kTensorAlignment).value();
  DeviceAddress start = memory->address();
  DeviceAddress results[] = {start, start + kTensorAlignment, start + 2 * kTensorAlignment};
  EXPECT_THAT(device->run(0, {.results = results}).error().message, HasSubstr("not finite"));
}

} // namespace
} // namespace neb::conformance
