// The keys that say how `nebula run` reaches a cloud, and a job without one of its clouds.
#include "frontends/job/IdleKeys.h"
#include "test/unit/job/Fixture.h"

#include <nlohmann/json.hpp>

namespace neb::job {
namespace {

using AccessTest = JobFixture;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr std::string_view kThreeClouds = R"(trust = ["rented", "far"]
share_with = "rented"
[partition]
clouds = ["home", "rented", "far"]
[[cloud]]
name = "home"
mirror_to = "rented"
[[cloud]]
name = "rented"
threads = 2
[[cloud]]
name = "far"
memory = "1GB"
[[link]]
between = ["home", "rented"]
[[link]]
between = ["home", "far"]
rtt = "5ms"
)";

TEST_F(AccessTest, TheWayToACloudDoesNotChangeWhatIsCompiled) {
  Result<Job> job = readTwoClouds({"cloud.rented.ssh=ssh://me@[::1]:22", "cloud.rented.folder=a b'",
                                   R"(cloud.rented.slurm=["--comment=a b", "--exclusive"])",
                                   "cloud.rented.away_after=1min"});
  ASSERT_TRUE(job) << faultOf(job);
  EXPECT_EQ(job->compiledJson, readTwoClouds()->compiledJson);
  EXPECT_THAT(job->compiledJson, testing::Not(HasSubstr("ssh")));
}

TEST_F(AccessTest, ADestinationIsNeitherAnOptionNorACommand) {
  for (const char *text : {"-oProxyCommand=x", "gpu -p 22", "$(id)@gpu", "gpu;id", "a'b", "a`b"})
    EXPECT_THAT(faultOf(readTwoClouds({fmt::format("cloud.rented.ssh={}", text)})),
                HasSubstr("ssh must be a destination"))
        << text;
}

TEST_F(AccessTest, SlurmTakesOptionsAndALoginNode) {
  EXPECT_THAT(faultOf(readTwoClouds({"cloud.rented.slurm=true"})), HasSubstr("needs ssh"));
  EXPECT_TRUE(readTwoClouds({"cloud.rented.slurm=false"}));
  for (const char *text : {"--partition gpu", "[-p, gpu]", "script.sh"})
    EXPECT_THAT(
        faultOf(readTwoClouds({"cloud.rented.ssh=a", fmt::format("cloud.rented.slurm={}", text)})),
        HasSubstr("options of sbatch"))
        << text;
}

TEST_F(AccessTest, SaysWhereAwayAfterHasNoEffect) {
  auto warningsWith = [&](const Overrides &overrides) {
    return describeIdleKeys(readTwoClouds(overrides).value(), /*steps=*/10);
  };
  EXPECT_THAT(warningsWith({"cloud.rented.away_after=1s"}), ElementsAre(HasSubstr("has ssh")));
  EXPECT_THAT(warningsWith({"cloud.home.ssh=a", "cloud.home.away_after=1s"}),
              ElementsAre(HasSubstr("owns the data")));
  EXPECT_THAT(
      warningsWith({"cloud.rented.ssh=a", "cloud.rented.away_after=1s", "train.mirror_every=5"}),
      testing::IsEmpty());
}

TEST_F(AccessTest, TellsWhichDeviceTheJobStates) {
  auto stated = [&](const Overrides &overrides) {
    return nlohmann::json::parse(readTwoClouds(overrides)->json)["traits"]["home"]["stated_device"];
  };
  EXPECT_TRUE(stated({}).is_null());
  EXPECT_EQ(stated({"cloud.home.device=cpu"}), "cpu");
  EXPECT_EQ(stated({"cloud.home.device=cuda"}), "cuda");
  EXPECT_EQ(stated({"cloud.home.device=cuda", "cloud.home.arch=sm_86"}), "cuda:sm_86");
}

TEST_F(AccessTest, ACloudIsLeftOutWithEveryMentionOfIt) {
  Result<Job> job = read(fmt::format("{}{}", kOneCloud, kThreeClouds), {"cloud.rented="});
  ASSERT_TRUE(job) << faultOf(job);
  ASSERT_EQ(job->clouds.size(), 2U);
  EXPECT_EQ(job->clouds[1].name, "far");
  EXPECT_FALSE(job->clouds[0].mirror);
  ASSERT_EQ(job->links.size(), 1U);
  EXPECT_EQ(job->links[0].roundTrip, Seconds(0.005));
  EXPECT_THAT(job->data().trusted, ElementsAre("far"));
  EXPECT_THAT(job->data().sharedWith, testing::IsEmpty());
  EXPECT_THAT(job->partition.route, testing::IsEmpty());
  EXPECT_FALSE(job->states("cloud.1.threads"));
  EXPECT_THAT(job->where("cloud.1.memory"), testing::EndsWith("job.toml:18"));
  EXPECT_THAT(job->where("link.0.rtt"), testing::EndsWith("job.toml:23"));
}

TEST_F(AccessTest, TheDataNeverPassesToAnotherCloud) {
  EXPECT_THAT(faultOf(readTwoClouds({"cloud.home="})), HasSubstr("owns the data"));
  EXPECT_THAT(faultOf(readTwoClouds({"data.cloud=rented", "cloud.rented="})),
              HasSubstr("owns the data"));
  EXPECT_THAT(faultOf(readTwoClouds({"cloud.rentd="})), HasSubstr("has no cloud"));
}

TEST_F(AccessTest, ADataParallelCloudTakesItsDataWithIt) {
  Result<Job> job = read(fmt::format(R"(model = {{ source = "model.onnx", loss = "mse" }}
train = {{ strategy = "data" }}
data = [{{ name = "a", train = "a.safetensors" }},
        {{ name = "b", train = "b.safetensors", cloud = "rented" }}]
{})",
                                     kTwoClouds),
                         {"cloud.home="});
  ASSERT_TRUE(job) << faultOf(job);
  ASSERT_EQ(job->dataSets.size(), 1U);
  EXPECT_EQ(job->data().name, "b");
}

} // namespace
} // namespace neb::job
