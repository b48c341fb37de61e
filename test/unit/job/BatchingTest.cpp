#include "frontends/job/Batching.h"
#include "test/unit/job/Fixture.h"

#include <bit>
#include <random>

namespace neb::job {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class BatchingTest : public JobFixture {
protected:
  static Split split(int64_t rows, int64_t width, const Histogram &lengths = {}) {
    Split result{.rows = rows, .tensors = {{"ids", {{DType::I32, {rows, width}}}}}};
    if (!lengths.empty())
      result.lengths["sequence"] = lengths;
    return result;
  }

  /// The batching with most rows.
  Result<Batching> choose(const Result<Job> &job, const Manifest &data) const {
    return listBatchings(job.value(), inputs, data).map([](auto all) { return all.back(); });
  }

  static std::vector<std::string> shapes(const Result<Batching> &batching) {
    std::vector<std::string> result;
    for (const Bucket &bucket : batching.value().buckets)
      result.push_back(fmt::format("{}x{}", bucket.rows, bucket.axes.at("sequence")));
    return result;
  }

  std::vector<ModelInput> inputs{
      {"ids", DType::I64, {{.symbol = "batch"}, {.symbol = "sequence"}}}};
};

TEST_F(BatchingTest, OffersEachCountThatWastesFewRowsUpTo512Tokens) {
  std::vector<int64_t> counts;
  for (Result<std::vector<Batching>> all =
           listBatchings(*read(kOneCloud), inputs, {split(1000, 64)});
       const Batching &batching : all.value())
    counts.push_back(batching.microBatches);
  EXPECT_THAT(counts, ElementsAre(32, 16, 11, 8, 7, 6, 5, 4));
}

TEST_F(BatchingTest, FollowsTheJobsCount) {
  Result<Batching> batching = choose(read(kOneCloud, {"train.micro_batches=3"}), {split(100, 8)});
  EXPECT_EQ(batching->rows, 11);
  EXPECT_EQ(batching->microBatches, 3);
}

TEST_F(BatchingTest, AFixedBatchAxisSetsTheRows) {
  inputs[0].shape[0] = {.size = 5};
  EXPECT_EQ(choose(read(kOneCloud), {split(100, 8)})->microBatches, 7);
  EXPECT_THAT(faultOf(choose(read(kOneCloud, {"train.micro_batches=2"}), {split(100, 8)})),
              HasSubstr("takes exactly 5 rows"));
  EXPECT_THAT(faultOf(choose(read(kOneCloud, {"model.loss=output:loss"}), {split(100, 8)})),
              HasSubstr("would have only 2"));
}

TEST_F(BatchingTest, AGraphsOwnLossGetsABucketForEachShortMicroBatch) {
  // Batches of 10 are 4 + 4 + 2 rows, the last batch has 3, and the evaluation's has 4 + 1.
  Result<Job> job =
      read(kOneCloud, {"model.loss=output:loss", "train.batch_size=10", "train.micro_batches=3"});
  EXPECT_THAT(shapes(choose(job, {split(23, 8), split(5, 8)})),
              ElementsAre("1x8", "2x8", "3x8", "4x8"));
}

TEST_F(BatchingTest, SplitsWithoutLengthsKeepTheirWidths) {
  EXPECT_THAT(
      shapes(choose(read(kOneCloud, {"train.batch_size=1"}), {split(9, 128), split(9, 129)})),
      ElementsAre("1x128", "1x129"));
}

TEST_F(BatchingTest, AxesThatDifferOnlyInNameAreNotMixedAcrossSplits) {
  inputs.push_back({"mask", DType::I64, {{.symbol = "mask.0"}, {.symbol = "mask.1"}}});
  Manifest data{split(9, 128), split(9, 129)};
  data.train.tensors["mask"] = data.train.tensors["ids"];
  data.eval->tensors["mask"] = data.eval->tensors["ids"];
  EXPECT_THAT(shapes(choose(read(kOneCloud, {"train.batch_size=1"}), data)),
              ElementsAre("1x128", "1x129"));
}

TEST_F(BatchingTest, TheLargestBucketHoldsTheLongestRowOfEitherSplit) {
  Manifest data{split(1000, 64, {{7, 900}, {30, 100}}), split(2, 64, {{41, 2}})};
  Result<Batching> batching = choose(read(kOneCloud, {"train.micro_batches=32"}), data);
  EXPECT_THAT(shapes(batching), ElementsAre("1x8", "1x32", "1x41"));
  EXPECT_NEAR(batching->buckets[0].share, 0.9, 0.01);
  EXPECT_EQ(batching->buckets[2].share, 0);
}

TEST_F(BatchingTest, TakesTheJobsLengthsIfTheyHoldEveryRow) {
  Manifest data{split(2, 64, {{7, 1}, {30, 1}})};
  Overrides overrides{"train.batch_size=1", "data.buckets=[16,32,64]"};
  EXPECT_THAT(shapes(choose(read(kOneCloud, overrides), data)), ElementsAre("1x16", "1x30"));
  EXPECT_THAT(faultOf(choose(read(kOneCloud, {"data.buckets=[16]"}), data)),
              HasSubstr("a row has length 30"));
  EXPECT_THAT(faultOf(choose(read(kOneCloud, overrides), {split(2, 64)})),
              HasSubstr("cannot be cut"));
}

int64_t paddedTokens(const Histogram &needs, const std::vector<int64_t> &lengths) {
  int64_t tokens = 0;
  for (auto [need, count] : needs)
    tokens += *std::ranges::lower_bound(lengths, need) * count;
  return tokens;
}

TEST(ChooseLengths, PadsAsLittleAsTheBestOfAllChoices) {
  constexpr int64_t kLongest = 35;
  std::mt19937 random(0); // NOLINT(bugprone-random-generator-seed): the test must repeat.
  for (int trial = 0; trial < 40; ++trial) {
    Histogram needs;
    for (int entry = 0; entry < 8; ++entry)
      needs[1 + random() % kLongest] += 1 + random() % 100;
    int count = 1 + trial % 4;

    int64_t least = std::numeric_limits<int64_t>::max();
    for (unsigned subset = 0; subset < 1U << (kLongest / 4); ++subset) {
      std::vector<int64_t> lengths;
      for (int64_t length = 4; length < kLongest; length += 4)
        if (subset >> (length / 4 - 1) & 1)
          lengths.push_back(length);
      lengths.push_back(kLongest);
      if (std::popcount(subset) < count)
        least = std::min(least, paddedTokens(needs, lengths));
    }
    std::vector<int64_t> chosen = chooseLengths(needs, kLongest, count, 0);
    EXPECT_LE(std::ssize(chosen), count);
    EXPECT_EQ(paddedTokens(needs, chosen), least) << "trial " << trial;
  }
}

} // namespace
} // namespace neb::job
