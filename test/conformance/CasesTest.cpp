// Every group of cases on the CPU.
#include "backends/fusion/RowPasses.h"
#include "backends/fusion/Schedule.h"
#include "test/conformance/Suite.h"

#include <gtest/gtest.h>

namespace neb::conformance {
namespace {

class Group : public testing::TestWithParam<std::string> {
protected:
  void SetUp() override { suite.addGroup(GetParam()); }
  Suite suite;
};

TEST_P(Group, MatchesTheInterpreter) {
  std::vector<DeviceTarget> targets = runnableTargets();
  // The batches of random graphs take turns on the targets.
  if (GetParam().starts_with("random_"))
    targets = {targets[GetParam().back() % targets.size()]};
  for (const DeviceTarget &target : targets) {
    Status status = suite.check(target);
    EXPECT_TRUE(status) << status.error().message;
  }
}

TEST_P(Group, FusesAsStated) {
  for (Case &test : suite.cases) {
    SCOPED_TRACE(test.stage.getName().str());
    fusion::ConstantPool constants;
    Result<fusion::Schedule> schedule = fusion::scheduleStage(test.stage, constants);
    ASSERT_TRUE(schedule);
    if (auto steps = test.stage->getAttrOfType<mlir::IntegerAttr>("case.steps"))
      EXPECT_EQ(schedule->steps.size(), steps.getInt());
    if (auto bytes = test.stage->getAttrOfType<mlir::IntegerAttr>("case.most_scratch"))
      EXPECT_LE(schedule->scratchBytes, bytes.getInt());
    auto passes = test.stage->getAttrOfType<mlir::IntegerAttr>("case.most_passes");
    int64_t found = 0;
    for (const fusion::Group &step : schedule->steps)
      if (passes && step.domain.rows > 1 && step.domain.columns > 1)
        found += llvm::count_if(
            fusion::RowPasses(buildKernel(schedule->graph, step), /*rescalesSums=*/true).passes,
            [](const auto &pass) { return !pass.loop.empty(); });
    EXPECT_LE(found, passes ? passes.getInt() : 0);
  }
}

INSTANTIATE_TEST_SUITE_P(All, Group, testing::ValuesIn(groupNames()),
                         [](const auto &info) { return info.param; });

} // namespace
} // namespace neb::conformance
