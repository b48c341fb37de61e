// Whole toy jobs on real threads and sockets, as `neb-run` runs them.
#include "runtime/host/RunCloud.h"
#include "runtime/checkpoint/CarryOver.h"
#include "test/sim/HashDevice.h"
#include "test/sim/Oracle.h"
#include "test/unit/runtime/Expectations.h"
#include "test/unit/runtime/Loopback.h"

#include <future>

namespace neb {
namespace {

class LocalJob {
public:
  explicit LocalJob(int cloudCount) : job(/*seed=*/5, cloudCount), ports(cloudCount) {
    job.writeBundles();
  }

  RunOptions optionsOf(CloudId cloud) const {
    RunOptions options{job.bundleFolder(cloud), job.runFolder(cloud)};
    for (CloudId peer : peersOf(job.bundles[cloud]))
      if (peer < cloud)
        options.peers.push_back(fmt::format("cloud{}={}", peer, ports[peer].address().text()));
    return options;
  }

  Status run(CloudId cloud, const RunOptions &options) {
    auto open = [&](std::string_view, const DeviceOptions &) -> Result<std::unique_ptr<Device>> {
      auto device = std::make_unique<sim::HashDevice>(job.bundles[cloud]);
      device->onRun = [this](const proto::Stage &) { stop = stop || --stagesUntilStop == 0; };
      return device;
    };
    return runCloud(options, open, stop);
  }

  std::vector<Status> runAll(const std::function<void(CloudId, RunOptions &)> &adjust = nullptr) {
    std::vector<std::future<Status>> running;
    for (CloudId cloud = 0; cloud < ports.size(); ++cloud) {
      RunOptions options = optionsOf(cloud);
      options.listenDescriptor = ports[cloud].lend();
      if (adjust)
        adjust(cloud, options);
      running.push_back(std::async(std::launch::async, &LocalJob::run, this, cloud, options));
    }
    std::vector<Status> outcomes(running.size());
    std::ranges::transform(running, outcomes.begin(), [](auto &cloud) { return cloud.get(); });
    return outcomes;
  }

  sim::ToyJob job;
  std::vector<Port> ports;
  std::atomic<int> stagesUntilStop = -1;
  std::atomic<bool> stop = false;
};

TEST(RunCloud, TrainsCorrectlyOnUpToEightClouds) {
  for (int cloudCount : {1, 2, 8}) {
    LocalJob local(cloudCount);
    std::ranges::for_each(local.runAll(), must<void>);
    sim::expectCorrectResults(local.job);
  }
}

TEST(RunCloud, StopsAndResumes) {
  LocalJob local(3);
  local.job.settings.steps = 40;
  local.job.writeBundles();
  local.stagesUntilStop = 100;
  for (const Status &status : local.runAll()) {
    ASSERT_FALSE(status);
    EXPECT_TRUE(status.error().message.starts_with("stopped and saved")) << status.error().message;
    EXPECT_EQ(status.error().status, ExitStatus::StoppedAndSaved);
  }
  local.stop = false;
  std::ranges::for_each(local.runAll(), must<void>);
  sim::expectCorrectResults(local.job);
}

TEST(RunCloud, CarriesARunOnInNewFolders) {
  LocalJob local(1);
  sim::ToyJob &job = local.job;
  job.settings = {.steps = 5, .lrSchedule = LrSchedule::Constant};
  job.writeBundles();
  std::ranges::for_each(local.runAll(), must<void>);
  std::vector<std::filesystem::path> old = {job.folder / "old"};
  std::filesystem::rename(job.runFolder(0), old[0]);

  job.settings.steps = 9;
  job.writeBundles();
  must(must(EarlierRun::open(old)).carryInto(job.bundleFolder(0)));
  std::ranges::for_each(local.runAll(), must<void>);
  sim::Results results = sim::readResults(job);
  EXPECT_EQ(results.weights, sim::computeAlone(job).weights);
  EXPECT_EQ(results.losses.front().first, 6);

  job.bundles[0].mutable_variables(2)->set_name("velocity");
  job.writeBundles();
  EXPECT_TRUE(
      isRefused(must(EarlierRun::open(old)).carryInto(job.bundleFolder(0)), "\"velocity\""));
}

TEST(RunCloud, CarriesOnOnlyFromAllCloudsOfARun) {
  LocalJob local(2);
  std::ranges::for_each(local.runAll(), must<void>);
  std::vector runs = {local.job.runFolder(1)};
  EXPECT_TRUE(isRefused(EarlierRun::open(runs), "cloud \"cloud0\""));
  runs.push_back(local.job.runFolder(0));
  EXPECT_EQ(must(EarlierRun::open(runs)).step(), local.job.settings.steps);
  EXPECT_TRUE(isRefused(EarlierRun::open({&local.job.folder.path, 1}), "has no checkpoint"));
}

TEST(RunCloud, AppliesSettingsThatAllCloudsShare) {
  LocalJob local(2);
  for (const Status &status : local.runAll([](CloudId cloud, RunOptions &options) {
         options.assignments = {fmt::format("train.learning_rate={}", cloud + 1)};
       }))
    EXPECT_TRUE(isRefused(status, "train.learning_rate is"));

  auto agree = [](CloudId, RunOptions &options) {
    options.assignments = {"train.learning_rate=2", "train.lr_schedule=cosine"};
  };
  std::ranges::for_each(local.runAll(agree), must<void>);
  local.job.settings.learningRate = 2;
  local.job.settings.lrSchedule = LrSchedule::Cosine;
  sim::expectCorrectResults(local.job);
}

TEST(RunCloud, RefusesBadOptionsBeforeTraining) {
  LocalJob local(2);
  auto runWith = [&](CloudId cloud, auto change) {
    RunOptions options = local.optionsOf(cloud);
    change(options);
    return local.run(cloud, options);
  };
  auto set = [&](const char *text) { return runWith(1, [&](auto &o) { o.assignments = {text}; }); };
  EXPECT_TRUE(isRefused(set("train.batch_size=4"), "only by compiling again"));
  EXPECT_TRUE(isRefused(set("train.steps"), "KEY=VALUE"));
  EXPECT_TRUE(isRefused(set("cloud.cloud.threads=1"), "did you mean \"cloud0\""));
  EXPECT_TRUE(isRefused(runWith(0, [](auto &) {}), "has no listening end"));
  EXPECT_TRUE(isRefused(runWith(0, [](auto &o) { o.listenDescriptor = 999; }), "not a listening"));
  EXPECT_TRUE(isRefused(runWith(0, [&](auto &o) { o.listen = local.ports[0].address().text(); }),
                        "Address already in use"));
  EXPECT_TRUE(isRefused(runWith(1, [&](auto &o) { o.key = local.job.bundleFolder(0) / "key.pem"; }),
                        "is not the key"));
}

} // namespace
} // namespace neb
