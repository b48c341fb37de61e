#include "frontends/job/IdleKeys.h"
#include "frontends/job/Tasks.h"
#include "test/unit/job/Fixture.h"

#include <random>

namespace neb::job {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using JobTest = JobFixture;

TEST_F(JobTest, FillsInDefaults) {
  Job job = read(kOneCloud).value();
  EXPECT_EQ(job.model().onnxFile, folder / "model.onnx");
  ASSERT_EQ(job.clouds.size(), 1U);
  EXPECT_FALSE(job.clouds[0].threads);
  EXPECT_FALSE(job.train.microBatches);
  EXPECT_EQ(job.model().optimizer.kind, Optimizer::Kind::AdamW);
  EXPECT_EQ(job.model().optimizer.weightDecay, 0);
  EXPECT_EQ(job.train.settings.clipNorm, 1);
  EXPECT_TRUE(job.train.dropout && job.train.shuffle);
}

TEST_F(JobTest, CountsEpochsWithTheirShortLastBatch) {
  Job job = read(kOneCloud, {"train.epochs=3", "train.batch_size=8"}).value();
  EXPECT_EQ(job.train.settingsFor(9).steps, 6);
  EXPECT_EQ(read(kOneCloud, {"train.epochs=0.001"})->train.settingsFor(9).steps, 1);
}

TEST_F(JobTest, OverridesByNameAndNumberWithoutQuotes) {
  Job job = readTwoClouds({"cloud.rented.threads=2", "link.0.rtt=80ms", "link.0.bandwidth=1Gbit/s",
                           "link.0.forward=fp16(svd(0.6))", "data.share_with=[rented]",
                           "model.freeze=layer.0", "cloud.0.memory=2GiB"})
                .value();
  EXPECT_EQ(job.clouds[1].threads, 2);
  EXPECT_EQ(job.clouds[0].memoryBytes, int64_t{2} << 30);
  EXPECT_DOUBLE_EQ(job.links[0].roundTrip->count(), 0.08);
  EXPECT_EQ(job.links[0].bandwidth->bitsPerSecond, 1e9);
  EXPECT_EQ(job.links[0].forward.share, 0.6);
  EXPECT_THAT(job.data().sharedWith, ElementsAre(1));
  EXPECT_THAT(job.model().freeze, ElementsAre("layer.0"));
}

TEST_F(JobTest, AnOverrideReplacesItsAlternativeAndAnEmptyOneRemoves) {
  EXPECT_FALSE(read(kOneCloud, {"train.epochs=2", "train.steps=5"})->train.epochs);
  EXPECT_FALSE(readTwoClouds({"link.0.rtt=80ms", "link.0.rtt="})->links[0].roundTrip);
}

TEST_F(JobTest, RunTimeValuesDoNotChangeWhatIsCompiled) {
  const std::string listening = "cloud.rented.address=127.0.0.1:7401";
  std::string plain = readTwoClouds({listening})->compiledJson;
  EXPECT_EQ(readTwoClouds({"train.steps=7", "train.learning_rate=1", "train.clip_norm=0",
                           "cloud.home.address=127.0.0.1:7400", "data.trust=rented"})
                ->compiledJson,
            plain);
  EXPECT_NE(readTwoClouds({listening, "train.seed=1"})->compiledJson, plain);
}

// A stored job is known by the hash of this text, so the order counts too.
TEST_F(JobTest, TasksAddNoKeyToWhatIsCompiled) {
  auto keysOf = [](const Json &table) {
    std::string keys;
    for (const auto &[key, value] : table.items())
      keys += key + " ";
    return keys;
  };
  for (const char *task : {"classification", "question-answering", "electra-generator"}) {
    Job job = read(kOneCloud, {"model.loss=", fmt::format("model.task={}", task)}).value();
    Json compiled = Json::parse(job.compiledJson);
    EXPECT_EQ(keysOf(compiled["model"]),
              "name source task loss targets tokenizer adapter_width revision init freeze lora "
              "shared_initializers low_rank_split ");
    EXPECT_THAT(keysOf(compiled["data"]),
                testing::StartsWith("name weight train eval eval_fraction prepared text label "
                                    "label_names max_length max_target_length stride prefix "
                                    "mask_probability encoding "));
  }
}

TEST_F(JobTest, TakesWhatATaskDeclares) {
  auto jobFor = [&](std::string_view task) {
    return read(kOneCloud, {"model.loss=", fmt::format("model.task={}", task)});
  };
  EXPECT_EQ(jobFor("classification")->model().loss, Loss::CrossEntropy);
  EXPECT_EQ(jobFor("regression")->model().loss, Loss::MeanSquaredError);
  EXPECT_TRUE(jobFor("causal-lm")->model().shiftsLabels);
  EXPECT_TRUE(jobFor("question-answering")->model().keepsLogits);
  Model generator = jobFor("electra-generator")->model();
  EXPECT_EQ(generator.loss, Loss::GraphOutput);
  EXPECT_EQ(generator.lossOutput, "loss");
  EXPECT_EQ(generator.targetsOutput, "targets");
  EXPECT_THAT(faultOf(jobFor("abnet-encoder")), HasSubstr("this task has no loss"));

  Job decoder =
      read(kOneCloud, {"model.loss=", "model.task=abnet-decoder", "model.adapter_width=8"}).value();
  EXPECT_THAT(describeIdleKeys(decoder, /*steps=*/10), testing::IsEmpty());
}

TEST_F(JobTest, ChecksATasksKeyByItsDeclaredType) {
  auto faultWith = [](std::string_view form, const Json &value) {
    Document document{.root = {{"key", value}}, .locations = {{"", "job.toml"}}};
    Reading reading{document};
    Table table(reading);
    TaskKey{.form = Json::parse(form)}.check(table, "key");
    return reading.firstError ? reading.firstError->message : "";
  };
  const std::tuple<std::string_view, Json, Json, std::string> cases[] = {
      {R"({"type": "integer", "most": 3})", 0, 4, "at most 3"},
      {R"({"type": "number", "above": 0})", 0.5, 0, "a number above 0"},
      {R"({"type": "number", "least": -1, "most": 1})", -1, 1.5, "at least -1 and at most 1"},
      {R"({"type": "text"})", "mean", 1, "text in quotes"},
      {R"({"type": "flag"})", true, "yes", "true or false"}};
  for (const auto &[form, right, wrong, phrase] : cases) {
    EXPECT_EQ(faultWith(form, right), "") << form;
    EXPECT_THAT(faultWith(form, wrong), HasSubstr(phrase));
  }
  EXPECT_EQ(faultWith(R"({"type": "any"})", Json::array({1, 2.5})), "");
}

TEST_F(JobTest, ExpandsGlobsInOrderInAFolderWithSpecialCharacters) {
  std::filesystem::path inner = folder / "run [1]";
  ASSERT_TRUE(createFolder(inner));
  for (const char *name : {"b.safetensors", "a.safetensors", "job.toml"})
    ASSERT_TRUE(writeFile(inner / name, kOneCloud));
  Overrides glob{"data.train=*.safetensors"};
  EXPECT_THAT(readJob(inner / "job.toml", glob)->data().train,
              ElementsAre(inner / "a.safetensors", inner / "b.safetensors"));
}

TEST_F(JobTest, NamesTheLineAndTheNearestName) {
  auto faultWith = [&](std::string_view more) {
    return faultOf(read(fmt::format("{}{}{}", kOneCloud, kTwoClouds, more)));
  };
  EXPECT_EQ(faultWith("[[link]]\nbetween = [\"home\", \"rentd\"]"),
            R"(job.toml:13: link 1 names cloud "rentd"; did you mean "rented"?)");
  EXPECT_EQ(faultWith("[train]\n\nlearningrate = 1"),
            R"(job.toml:14: unknown key "learningrate" in train; did you mean "learning_rate"?)");
  EXPECT_THAT(faultWith("[train]\nsteps = "), HasSubstr("job.toml:13: this is not valid TOML"));
  EXPECT_THAT(faultWith("[train]\nsteps = 1\nepochs = 1"), HasSubstr("job.toml:14: give either"));
  EXPECT_EQ(faultWith("[[cloud]]\nname = \"far\""),
            R"(job.toml:12: no path of links joins cloud "far" to "home"; )"
            R"(add a [[link]] with between = ["home", "far"])");
}

TEST_F(JobTest, AMisspeltKeyIsReportedBeforeTheKeyThatItLeavesMissing) {
  EXPECT_THAT(faultOf(read("[model]\nsorce = \"m.onnx\"")), HasSubstr(R"(did you mean "source"?)"));
}

TEST_F(JobTest, RefusesWrongValuesAndAbsentFeatures) {
  const std::pair<std::string, std::string> cases[] = {
      {"train.steps=0", "train.steps must be a whole number from 1"},
      {"train.batch_size=2.0", "must be a whole number of at least 1, not 2.0"},
      {"train.micro_batches=33", "from 1 to batch_size (32)"},
      {"train.weight_decay=nan", "must be a number of at least 0"},
      {"train.optimizer=adam", R"(did you mean "adamw"?)"},
      {"train.momentum=0.9", R"(is for optimizer = "sgd")"},
      {"train.betas=[0.9]", "two numbers"},
      {"train.dropout=yes", "true or false"},
      {"model.loss=crossentropy", R"(did you mean "cross_entropy"?)"},
      {"model.task=regression", "either task or loss"},
      {"model.task=regresion", R"(did you mean "regression"?)"},
      {"model.adapter_width=0", "must be a whole number of at least 1"},
      {"model.adapter_widht=8", R"(did you mean "adapter_width"?)"},
      {"data.stride=8", "is for text"},
      {"model.init=random", "does not say how to draw"},
      {"model.low_rank_split.rank=8", "say where to split"},
      {"model.lora.ranks=8", R"(unknown key "ranks" in model.lora)"},
      {"data.max_length=8", "is for text"},
      {"data.eval=dev.tsv", "mixes text and tensors"},
      {"data.cloud=elsewhere", "the job's clouds are home, rented"},
      {"data.trust=rentd", R"(did you mean "rented"?)"},
      {"cloud.home.name=../x", "letters, digits"},
      {"cloud.rented.name=home", "two clouds are named"},
      {"cloud.home.address=host", "HOST:PORT"},
      {"cloud.home.memory=16", R"(such as "16GiB")"},
      {"cloud.home.public_key=abc", "nebula keygen"},
      {"cloud.home.mirror_to=home", "only to another cloud"},
      {"cloud.home.mirror_to=rentd", R"(did you mean "rented"?)"},
      {"cloud.hom.threads=1", R"(has no cloud "hom")"},
      {"link.0.bandwidth=0Mbit/s", "a rate such as"},
      {"link.0.between=[home,home]", "to itself"},
      {"link.0.forward=int9", "unknown codec"},
      {"link.1.rtt=1ms", R"(has no link "1")"},
      {"partition.clouds=[home,home]", "twice in a row"},
      {"steps=3", "write SECTION.KEY=VALUE"},
  };
  for (const auto &[override, phrase] : cases) {
    std::string fault = faultOf(readTwoClouds({override}));
    EXPECT_THAT(fault, HasSubstr(phrase)) << override;
    if (override != "model.task=regression")
      EXPECT_THAT(fault, testing::StartsWith("--set " + override + ": "));
  }
}

TEST_F(JobTest, RefusesAKeyOfCountlessParts) {
  for (std::string_view part : {"a.", "\"a,\".", "'=' . "}) {
    std::string key;
    for (int count = 0; count < 100'000; ++count)
      key += part;
    for (const std::string &line : {key + "a = 1", "[" + key + "a]", "b = { " + key + "a = 1 }"})
      EXPECT_THAT(faultOf(read("\n" + line)), HasSubstr("job.toml:2: this key has more than"));
    EXPECT_THAT(faultOf(readTwoClouds({"train.steps={" + key + "a=1}"})), HasSubstr("train.steps"));
  }
  std::string dots(40, '.');
  EXPECT_TRUE(
      read(fmt::format("{}name = 'a'  # {}\neval = \"{}.safetensors\"", kOneCloud, dots, dots)));
}

TEST_F(JobTest, RemovesAKeyThatIsAbsentButNotOneThatIsUnknown) {
  Result<Job> job = readTwoClouds({"link.0.bandwidth=", "model.lora.rank=", "plan.measured="});
  ASSERT_TRUE(job) << faultOf(job);
  EXPECT_FALSE(job->model().lora);
  EXPECT_EQ(job->compiledJson, readTwoClouds()->compiledJson);
  EXPECT_THAT(faultOf(readTwoClouds({"link.0.bandwith="})), HasSubstr(R"(mean "bandwidth"?)"));
  EXPECT_THAT(faultOf(readTwoClouds({"trian.steps="})), HasSubstr(R"(mean "train"?)"));
}

TEST_F(JobTest, SaysWhichKeysHaveNoEffect) {
  auto warningsWith = [&](const Overrides &overrides) {
    return describeIdleKeys(readTwoClouds(overrides).value(), /*steps=*/10);
  };
  for (const char *idle :
       {"train.precision=tf32", "train.mirror_every=5", "train.warmup_steps=11",
        "train.eval_every=5", "model.adapter_width=8", "model.tokenizer=some/name"})
    EXPECT_THAT(warningsWith({idle}),
                ElementsAre(testing::StartsWith(fmt::format("--set {}: ", idle))));
  EXPECT_THAT(warningsWith({"link.0.phases=[{from_step=11}]"}),
              ElementsAre(HasSubstr("ends at step 10")));
  EXPECT_THAT(
      warningsWith({"train.precision=tf32", "cloud.rented.device=cuda", "train.mirror_every=5",
                    "cloud.rented.mirror_to=home", "train.warmup_steps=9"}),
      testing::IsEmpty());
  EXPECT_THAT(warningsWith({"train.mirror_every=5", "train.mirror_every="}), testing::IsEmpty());
}

TEST_F(JobTest, DamagedTextIsReadOrRefusedWithItsPlace) {
  const std::string whole =
      fmt::format("{}{}rtt = \"5ms\"\n[train]\nbetas = [0.5, 0.5]\n", kOneCloud, kTwoClouds);
  constexpr std::string_view kLetters = "[]{}\"=.,\n#0a- \xff";
  std::mt19937 random(0); // NOLINT(bugprone-random-generator-seed): the test must repeat.
  for (int trial = 0; trial < 300; ++trial) {
    std::string text = whole;
    text.replace(random() % text.size(), random() % 12, random() % 3,
                 kLetters[random() % kLetters.size()]);
    if (Result<Job> job = read(text); !job)
      EXPECT_THAT(faultOf(job), testing::StartsWith("job.toml:")) << text;
  }
}

} // namespace
} // namespace neb::job
