#include "frontends/job/Parts.h"
#include "test/unit/job/Fixture.h"

#include <numeric>
#include <random>

namespace neb::job {
namespace {

using DataParallelTest = JobFixture;

TEST_F(DataParallelTest, EachCloudsJobBlamesItsOwnLines) {
  Result<Job> job = read(fmt::format(R"(model = {{ source = "model.onnx", loss = "mse" }}
train = {{ strategy = "data" }}
data = [{{ name = "a", cloud = "rented", train = "a.safetensors" }},
        {{ name = "b", train = "b.safetensors" }}]
{})",
                                     kTwoClouds));
  ASSERT_TRUE(job) << job.error().message;
  Job first = jobOfSite(*job, 0), second = jobOfSite(*job, 1);
  EXPECT_EQ(first.clouds[0].name, "rented");
  EXPECT_THAT(first.where("cloud.0.name"), testing::EndsWith("job.toml:8"));
  EXPECT_EQ(second.data().train[0].filename(), "b.safetensors");
  EXPECT_THAT(second.where("data.train"), testing::EndsWith("job.toml:4"));
}

TEST(ShareBatch, DealsOutEveryRowInProportion) {
  std::mt19937 random(0); // NOLINT(bugprone-random-generator-seed): the test must repeat.
  for (int trial = 0; trial < 2000; ++trial) {
    std::vector<int64_t> rows(1 + random() % 6);
    for (int64_t &count : rows)
      count = 1 + random() % (1 << random() % 12);
    int64_t total = std::reduce(rows.begin(), rows.end()), sets = std::ssize(rows);
    int64_t batch = sets + random() % 200, taken = std::min(batch, total);
    std::vector<int64_t> shares =
        shareBatch(batch, rows, std::vector<double>(rows.begin(), rows.end()));
    ASSERT_EQ(std::reduce(shares.begin(), shares.end()), taken);
    for (int64_t set = 0; set < sets; ++set) {
      ASSERT_GE(shares[set], 1);
      ASSERT_LE(shares[set], rows[set]);
      ASSERT_NEAR(shares[set], double(taken * rows[set]) / total, sets);
    }
  }
}

} // namespace
} // namespace neb::job
