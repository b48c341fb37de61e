#include "frontends/job/Parts.h"
#include "test/unit/job/Fixture.h"

namespace neb::job {
namespace {

using EnsembleTest = JobFixture;
using testing::ElementsAre;
using testing::HasSubstr;

/// A stream from one model, and another from a pair of models with paired data.
constexpr std::string_view kJob = R"(
model = [
  { name = "solo", source = "a.onnx", loss = "mse", cloud = "a", data = "x" },
  { name = "lower", source = "b.onnx", cloud = "b", data = "y" },
  { name = "upper", source = "c.onnx", loss = "mse", cloud = "c", data = "z", from = "lower" },
  { name = "last", source = "d.onnx", loss = "mse", cloud = "hub", from = ["solo", "upper"] }]
data = [{ name = "z", train = "z.safetensors", share_with = "hub" },
        { name = "y", train = "y.safetensors", share_with = "hub" },
        { name = "x", train = "x.safetensors", share_with = "hub", weight = 3 }]
train = { optimizer = "sgd", momentum = 0.5 }
cloud = [{ name = "hub" }, { name = "c" }, { name = "b" }, { name = "a", away_after = "5s" }]
link = [{ between = ["a", "hub"] }, { between = ["c", "hub"] }, { between = ["b", "c"] }]
)";

TEST_F(EnsembleTest, EachLossIsAJobOfItsOwn) {
  Result<Job> job = read(kJob, {"model.upper.train.optimizer=adamw"});
  ASSERT_TRUE(job) << job.error().message;
  std::vector<Job> parts = splitByLoss(*job);
  ASSERT_EQ(parts.size(), 3U);
  EXPECT_EQ(parts[0].data().weight, 3);
  EXPECT_THAT(parts[0].where("data.train"), testing::EndsWith("job.toml:9"));
  EXPECT_TRUE(parts[2].dataSets.empty());

  const Job &pair = parts[1];
  ASSERT_EQ(pair.models.size(), 2U);
  EXPECT_EQ(pair.models[0].optimizer.momentum, 0.5);
  EXPECT_EQ(pair.models[1].optimizer.kind, Optimizer::Kind::AdamW);
  EXPECT_EQ(pair.clouds[pair.data().owner].name, "b");
  EXPECT_EQ(pair.clouds[pair.dataSets[1].owner].name, "c");
  EXPECT_EQ(pair.links.size(), 1U);
  EXPECT_THAT(pair.partition.route, ElementsAre(0, 1));
  EXPECT_THAT(pair.partition.cuts, ElementsAre("upper/*"));
}

TEST_F(EnsembleTest, WhatCannotBeJoinedIsRefused) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"model.upper.name=solo", "two models are named"},
      {"model.solo.name=a/b", "letters, digits"},
      {"model.solo.cloud=", "say in which cloud"},
      {"model.upper.from=lowr", R"(did you mean "lower"?)"},
      {"model.lower.from=upper", "is listed before"},
      {"model.last.from=solo", "exactly one later model, but is in 0"},
      {"model.last.loss=", "needs a loss"},
      {"model.solo.loss=", "take turns"},
      {"model.lower.loss=mse", "must be the last"},
      {"model.last.data=x", "its data lies in"},
      {"model.solo.data=w", "no [[data]] has that name"},
      {"model.solo.data=", "needs data"},
      {"model.solo.low_rank_split={block = 1, rank = 2}", "lies in one cloud"},
      {"model.solo.targets=count", "counts the targets of"},
      {"model.last.inputs=3", "a table such as"},
      {"data.y.share_with=", R"(allow that with share_with = ["hub"])"},
      {"data.z.weight=2", "paired with an earlier one"},
      {"link.2.between=[b,hub]", R"(between = ["b", "c"])"},
      {"cloud.c.away_after=1s", "does more than stream"},
      {"cloud.a.mirror_to=hub", "has or keeps a mirror"},
      {"train.batch_size=1", "at least 2"},
      {"train.strategy=data", "for a job of one model"},
      {"partition.clouds=[a]", "remove [partition]"},
  };
  for (const auto &[override, phrase] : cases)
    EXPECT_THAT(faultOf(read(kJob, {override})), HasSubstr(phrase)) << override;
  // The engine goes on only without a stream. Any other cloud is left to `nebula run`.
  EXPECT_TRUE(read(kJob)->clouds[3].awayAfter);
  EXPECT_FALSE(readTwoClouds({"cloud.rented.away_after=1s"})->clouds[1].awayAfter);
  EXPECT_THAT(faultOf(readTwoClouds({"data.weight=2"})), HasSubstr("several [[model]]"));
}

TEST_F(EnsembleTest, OneModelInDoubleBracketsIsAPlainJob) {
  Result<Job> job = read(R"([[model]]
name = "only"
source = "model.onnx"
loss = "mse"
[data]
train = "train.safetensors")");
  ASSERT_TRUE(job) << job.error().message;
  EXPECT_FALSE(job->isEnsemble());
  EXPECT_THAT(job->where("model.loss"), testing::EndsWith("job.toml:4"));
}

} // namespace
} // namespace neb::job
