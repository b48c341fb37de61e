#include "frontends/job/DataChecks.h"
#include "frontends/job/TensorData.h"
#include "support/Safetensors.h"
#include "test/unit/job/Fixture.h"

#include <array>
#include <cstring>
#include <numeric>

namespace neb::job {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;

using Columns = std::map<std::string, std::vector<int32_t>>;

class DataTest : public JobFixture {
protected:
  void save(const std::string &file, const Columns &columns) const {
    std::vector<NamedSpec> specs;
    for (const auto &[name, values] : columns)
      specs.push_back({name, {DType::I32, {std::ssize(values)}}});
    SafetensorsWriter writer = SafetensorsWriter::create(folder / file, specs).value();
    for (const auto &[name, values] : columns)
      ASSERT_TRUE(writer.append(std::as_bytes(std::span(values))));
    ASSERT_TRUE(writer.commit());
  }

  std::vector<int32_t> load(const std::string &file, const std::string &name) const {
    SafetensorsFile tensors = SafetensorsFile::open(folder / "data" / file).value();
    std::span<const std::byte> bytes = tensors.find(name)->bytes;
    std::vector<int32_t> values(bytes.size() / sizeof(int32_t));
    std::memcpy(values.data(), bytes.data(), bytes.size());
    return values;
  }

  Result<Manifest> prepare(const Overrides &overrides = {}) const {
    return prepareTensors(read(kOneCloud, overrides).value(), folder / "data");
  }
};

TEST_F(DataTest, JoinsFilesAndWritesAManifestThatReadsBack) {
  save("a.safetensors", {{"labels", {2, -100}}, {"lengths.sequence", {3, 5}}});
  save("b.safetensors", {{"labels", {7}}, {"lengths.sequence", {3}}});
  ASSERT_TRUE(prepare({"data.train=?.safetensors"}));
  EXPECT_THAT(load("train.safetensors", "labels"), ElementsAre(2, -100, 7));

  Manifest manifest = readManifest(folder / "data").value();
  EXPECT_FALSE(manifest.eval);
  EXPECT_EQ(manifest.train.tensors["labels"].min, 2);
  EXPECT_EQ(manifest.train.tensors["labels"].max, 7);
  EXPECT_THAT(manifest.train.lengths["sequence"], ElementsAre(Pair(3, 2), Pair(5, 1)));
}

TEST_F(DataTest, HoldsOutEachRowAtMostOnceWhateverTheSeed) {
  std::vector<int32_t> ids(100);
  std::iota(ids.begin(), ids.end(), 0);
  save("train.safetensors", {{"a", ids}, {"b", ids}});
  ASSERT_TRUE(prepare({"data.eval_fraction=0.2"}));
  std::vector<int32_t> held = load("eval.safetensors", "a");
  EXPECT_EQ(held.size(), 20U);
  EXPECT_EQ(load("eval.safetensors", "b"), held);
  std::vector<int32_t> all;
  std::ranges::merge(load("train.safetensors", "a"), held, std::back_inserter(all));
  EXPECT_EQ(all, ids);

  ASSERT_TRUE(prepare({"data.eval_fraction=0.2", "train.seed=1"}));
  EXPECT_EQ(load("eval.safetensors", "a"), held);
}

TEST_F(DataTest, ReadsUnsignedIntegers) {
  auto prepareWith = [&]<typename T>(T highest) {
    std::array<T, 2> values{7, highest};
    std::string header =
        fmt::format(R"({{"ids":{{"dtype":"U{}","shape":[2],"data_offsets":[0,{}]}}}})",
                    8 * sizeof(T), sizeof values);
    uint64_t length = header.size();
    EXPECT_TRUE(writeFile(folder / "train.safetensors",
                          fmt::format("{}{}{}", asText(std::as_bytes(std::span(&length, 1))),
                                      header, asText(std::as_bytes(std::span(values))))));
    return prepare();
  };
  EXPECT_EQ(prepareWith(uint16_t{50256}).value().train.tensors["ids"].max, 50256);
  EXPECT_THAT(load("train.safetensors", "ids"), ElementsAre(7, 50256));
  EXPECT_EQ(prepareWith(UINT32_MAX).value().train.tensors["ids"].max, UINT32_MAX);
  EXPECT_EQ(prepareWith(uint64_t{9}).value().train.tensors["ids"].max, 9);
  EXPECT_THAT(faultOf(prepareWith(UINT64_MAX)), HasSubstr("2^63 or more"));
}

TEST_F(DataTest, APatternDoesNotTakeInTheEvaluationFile) {
  save("train.safetensors", {{"a", {1, 2}}});
  save("dev.safetensors", {{"a", {3, 4}}});
  save("dev-copy.safetensors", {{"a", {3, 4}}});
  ASSERT_TRUE(prepare({"data.train=*.safetensors", "data.eval=dev.safetensors"}));
  EXPECT_THAT(load("train.safetensors", "a"), ElementsAre(1, 2));
  EXPECT_THAT(load("eval.safetensors", "a"), ElementsAre(3, 4));
}

TEST_F(DataTest, OnlyTheUserMayReadPreparedData) {
  namespace fs = std::filesystem;
  save("train.safetensors", {{"a", {1, 2}}});
  ASSERT_TRUE(prepare({"data.eval_fraction=0.5"}));
  for (const fs::directory_entry &file : fs::directory_iterator(folder / "data"))
    EXPECT_EQ(file.status().permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(DataTest, RefusesFilesThatAreNotRows) {
  EXPECT_THAT(faultOf(prepare()), HasSubstr("job.toml:5: train.safetensors"));
  save("train.safetensors", {{"a", {1, 2}}, {"b", {1}}});
  EXPECT_THAT(faultOf(prepare()), HasSubstr(R"(tensor "b" has 1 rows, but "a" has 2)"));
  save("train.safetensors", {{"a", {1}}});
  save("more.safetensors", {{"b", {1}}});
  EXPECT_THAT(faultOf(prepare({"data.train=*.safetensors"})), HasSubstr("is missing"));
}

TEST_F(DataTest, NeverOverwritesTheUsersFiles) {
  save("train.safetensors", {{"a", {1}}});
  EXPECT_THAT(faultOf(prepareTensors(read(kOneCloud).value(), folder)),
              HasSubstr("would overwrite"));
}

TEST_F(DataTest, RefusesADamagedManifest) {
  auto faultWith = [&](std::string_view text) {
    EXPECT_TRUE(writeFile(folder / kManifestFile, text));
    return faultOf(readManifest(folder));
  };
  auto withSplit = [](std::string_view fields) {
    return fmt::format(R"({{"version":1,"splits":{{"train":{{"sha256":"","tensors":{{}},{}}}}}}})",
                       fields);
  };
  EXPECT_THAT(faultWith("{"), HasSubstr("manifest.json: is damaged"));
  EXPECT_THAT(faultWith(R"({"version":2})"), HasSubstr("has version 2"));
  EXPECT_THAT(faultWith(withSplit(R"("file":"../x","rows":1)")), HasSubstr("beside the manifest"));
  EXPECT_THAT(faultWith(withSplit(R"("file":"x","rows":0)")), HasSubstr("has no rows"));
  EXPECT_THAT(faultWith(withSplit(R"("file":"x","rows":3,"lengths":{"s":{"4":2}})")),
              HasSubstr("count 2 rows, but the split has 3"));
}

class DataChecksTest : public JobFixture {
protected:
  Result<std::vector<int64_t>> fit(const std::vector<int64_t> &target) const {
    return fitLabels(inputs, data, kLabelsInput, Loss::CrossEntropy, {4, {{"sequence", 8}}},
                     target);
  }

  std::vector<ModelInput> inputs{
      {"ids", DType::I64, {{.symbol = "batch"}, {.symbol = "sequence"}}}};
  Manifest data{{.origin = "rows",
                 .rows = 9,
                 .tensors = {{"ids", {{DType::U8, {9, 16}}, 0, 50}},
                             {"labels", {{DType::I8, {9, 16}}, 0, 3}}}}};
};

TEST_F(DataChecksTest, ShowsBothSidesOfAMismatch) {
  EXPECT_TRUE(checkShapes(inputs, data));
  inputs[0].shape[1] = {.size = 12};
  EXPECT_EQ(faultOf(checkShapes(inputs, data)),
            R"(rows: tensor "ids" is U8[9, 16], but the model takes [rows, 12])");
  inputs[0].dtype = DType::F32;
  EXPECT_THAT(faultOf(checkShapes(inputs, data)), HasSubstr("the model takes floats"));
  inputs[0].name = "x";
  EXPECT_EQ(faultOf(checkShapes(inputs, data)),
            R"(rows has no tensor "x", which the model takes; it has ids, labels)");
}

TEST_F(DataChecksTest, RefusesLengthsBeyondTheTensors) {
  data.train.lengths["sequence"] = {{17, 9}};
  EXPECT_THAT(faultOf(checkShapes(inputs, data)),
              HasSubstr("length 17, but the tensors hold only 16"));
}

TEST_F(DataChecksTest, CutsLabelsOnlyAlongAnAxisOfTheInputs) {
  EXPECT_THAT(fit({4, 8}).value(), ElementsAre(4, 8));
  EXPECT_THAT(faultOf(fit({4})), HasSubstr("needs labels of shape [rows]"));
  data.train.tensors["labels"].spec.shape = {9, 12};
  EXPECT_THAT(faultOf(fit({4, 8})), HasSubstr("needs labels of shape [rows, 8]"));
  data.train.tensors["labels"].spec.shape = {9, 1};
  EXPECT_THAT(fit({4}).value(), ElementsAre(4, 1));
}

TEST_F(DataChecksTest, RefusesValuesOutOfRangeAndLabelsThatAreAllIgnored) {
  EXPECT_TRUE(checkLimit(data, "ids", 51));
  EXPECT_THAT(faultOf(checkLimit(data, "ids", 50)), HasSubstr(R"("ids" holds 50)"));
  EXPECT_THAT(faultOf(checkLimit(data, "labels", 3)), HasSubstr("the model has 3 classes"));
  data.train.tensors["labels"].max.reset();
  EXPECT_THAT(faultOf(fit({4, 8})), HasSubstr("every label is -100"));
}

} // namespace
} // namespace neb::job
