#include "runtime/data/Dataset.h"
#include "runtime/data/RowOrder.h"
#include "support/Random.h"
#include "test/unit/runtime/Expectations.h"

#include <set>

namespace neb {
namespace {

using Rows = std::vector<uint64_t>;
using Integers = std::vector<int32_t>;

TEST(RowOrder, EveryEpochVisitsEachRowOnce) {
  for (uint64_t size : {1, 2, 3, 9, 16, 17, 1000}) {
    std::set<uint64_t> seen;
    for (uint64_t position = 0; position < size; ++position)
      seen.insert(shuffled(position, size, /*seed=*/size, /*epoch=*/1));
    EXPECT_EQ(seen.size(), size);
    EXPECT_EQ(*seen.rbegin(), size - 1);
  }
}

TEST(RowOrder, FavoursNoPlace) {
  constexpr int kSize = 10, kEpochs = 2000;
  int counts[kSize][kSize] = {};
  for (int epoch = 0; epoch < kEpochs; ++epoch)
    for (int position = 0; position < kSize; ++position)
      ++counts[position][shuffled(position, kSize, /*seed=*/0, epoch)];
  double chiSquare = 0, expected = double(kEpochs) / kSize;
  for (auto &row : counts)
    for (int count : row)
      chiSquare += (count - expected) * (count - expected) / expected;
  EXPECT_LT(chiSquare, 140); // It averages 90, with a deviation of 14.
}

TEST(RowOrder, WrapsRoundAfterAShortBatch) {
  proto::Data data;
  data.set_batch_size(4);
  data.mutable_train()->set_rows(9);
  EXPECT_EQ(rowsOfStep(data, 2), (Rows{4, 5, 6, 7}));
  EXPECT_EQ(rowsOfStep(data, 3), (Rows{8}));
  EXPECT_EQ(rowsOfStep(data, 4), (Rows{0, 1, 2, 3}));
}

class DatasetTest : public testing::Test {
protected:
  void addBucket(int64_t rows, int64_t width, int64_t limit = 10) {
    proto::Graph &graph = *bundle.add_graphs();
    graph.set_rows(rows);
    (*graph.mutable_axis_sizes())["sequence"] = width;
    *graph.add_values() = toProto({DType::I32, {rows, width}});
    proto::Input &input = *graph.add_inputs();
    input.set_name("labels");
    input.set_limit(limit);
  }

  Result<Dataset> open() {
    proto::Split &split = *bundle.mutable_data()->mutable_train();
    split.set_file("train");
    split.set_rows(3);
    split.set_sha256(sim::writeTensors(folder / "train", tensors));
    return Dataset::open(folder.path, bundle, proto::Graph::TRAIN);
  }

  template <typename T>
  std::vector<T> load(const Dataset &data, const MicroBatch &batch, const char *name,
                      const TensorSpec &spec) {
    std::vector<T> values(spec.elements());
    data.load(batch, name, spec, std::as_writable_bytes(std::span(values)));
    return values;
  }

  sim::ScratchFolder folder;
  proto::Bundle bundle;
  std::vector<sim::IntegerTensor> tensors = {
      {{"labels", {DType::I8, {3, 3}}}, {1, -100, -100, 2, 3, 4, 5, 6, -100}},
      {{"lengths.sequence", {DType::U8, {3}}}, {1, 3, 2}}};
};

TEST_F(DatasetTest, SortsPadsCropsAndFills) {
  addBucket(2, 4);
  addBucket(2, 1);
  Dataset data = must(open());
  std::vector<MicroBatch> batches = must(data.cut(Rows{0, 1, 2}, /*step=*/7));
  ASSERT_EQ(batches.size(), 2U);
  EXPECT_EQ(batches[0].graph, 0U);
  EXPECT_EQ(load<int32_t>(data, batches[0], "labels", {DType::I32, {2, 4}}),
            (Integers{2, 3, 4, -100, 5, 6, -100, -100}));
  EXPECT_EQ(load<uint32_t>(data, batches[0], "row_keys", {DType::I32, {2}}),
            (std::vector{rowKey(0, 7, 1), rowKey(0, 7, 2)}));
  EXPECT_EQ(batches[1].graph, 1U);
  EXPECT_EQ(load<int32_t>(data, batches[1], "labels", {DType::I32, {2, 1}}), (Integers{1, 1}));
  EXPECT_EQ(load<float>(data, batches[1], "row_weights", {DType::F32, {2}}),
            (std::vector<float>{1, 0}));
}

TEST_F(DatasetTest, GivesAnEvaluationRowTheSameKeyInEveryStepAndPlace) {
  addBucket(1, 3);
  must(open());
  bundle.mutable_graphs(0)->set_kind(proto::Graph::EVAL);
  *bundle.mutable_data()->mutable_eval() = bundle.data().train();
  Dataset data = must(Dataset::open(folder.path, bundle, proto::Graph::EVAL));
  // Row 1 is the longest, and so comes first.
  auto firstKey = [&](const Rows &rows, int64_t step) {
    return must(data.cut(rows, step))[0].rows[0].key;
  };
  EXPECT_EQ(firstKey({1}, 3), firstKey({0, 1}, 7));
  EXPECT_NE(firstKey({1}, 3), firstKey({2}, 3));
}

TEST_F(DatasetTest, TakesTheBucketWithFewestRows) {
  addBucket(2, 3);
  addBucket(1, 3);
  EXPECT_EQ(must(must(open()).cut(Rows{0, 1, 2}, 1)).back().graph, 1U);
}

TEST_F(DatasetTest, GivesARowABucketWhoseLimitItKeeps) {
  addBucket(1, 2, /*limit=*/2);
  addBucket(1, 3, /*limit=*/7);
  Dataset data = must(open());
  EXPECT_EQ(must(data.cut(Rows{0}, 1))[0].graph, 0U);
  EXPECT_EQ(must(data.cut(Rows{2}, 1))[0].graph, 1U);
}

TEST_F(DatasetTest, NeverCropsRowsOfUnknownLength) {
  tensors.pop_back();
  addBucket(2, 2);
  EXPECT_TRUE(isRefused(open(), "wider than any shape"));
  addBucket(2, 3);
  EXPECT_EQ(must(must(open()).cut(Rows{0}, 1))[0].graph, 1U);
}

TEST_F(DatasetTest, RefusesARowThatNoBucketHolds) {
  addBucket(2, 2);
  EXPECT_TRUE(isRefused(open(), "row 1 has length 3"));
}

TEST_F(DatasetTest, RefusesValuesOutsideTheModelsRange) {
  addBucket(2, 3);
  for (int64_t value : {10, -1}) {
    tensors[0].values[7] = value;
    EXPECT_TRUE(isRefused(open(), fmt::format("row 2 of tensor \"labels\" holds {}", value)));
  }
}

TEST_F(DatasetTest, RefusesMissingAndMistypedTensors) {
  addBucket(2, 3);
  tensors[0].named.spec.dtype = DType::F32;
  EXPECT_TRUE(isRefused(open(), "is F32[3, 3]"));
  tensors[0].named.name = "label";
  EXPECT_TRUE(isRefused(open(), "has no tensor \"labels\""));
}

TEST_F(DatasetTest, RefusesAnotherFile) {
  addBucket(2, 3);
  must(open());
  tensors[0].values[0] = 2;
  sim::writeTensors(folder / "train", tensors);
  EXPECT_TRUE(isRefused(Dataset::open(folder.path, bundle, proto::Graph::TRAIN), "SHA-256"));
}

} // namespace
} // namespace neb
