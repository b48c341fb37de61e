#include "runtime/checkpoint/CarryOver.h"
#include "runtime/format/Keys.h"
#include "support/Elements.h"
#include "support/Sha256.h"
#include "test/sim/Simulator.h"
#include "test/unit/runtime/Expectations.h"

#include <cmath>

namespace neb {
namespace {

namespace fs = std::filesystem;

TEST(Settings, SurviveTheirTextForm) {
  RunSettings settings{7, 1.0 / 3, LrSchedule::Cosine, 2, 0, 5, 0, 3, 9, Seconds(90)}, copy;
  for (const auto &[key, text] : settingsAsText(settings))
    must(setRunSetting(copy, key, text));
  EXPECT_EQ(settingsAsText(copy), settingsAsText(settings));
  EXPECT_EQ(copy.learningRate, settings.learningRate);
}

TEST(Settings, RefuseWhatCannotWork) {
  RunSettings settings;
  for (auto [key, text] : {std::pair("steps", "0"),
                           {"steps", "1.5"},
                           {"steps", "9999999999"},
                           {"learning_rate", "nan"},
                           {"learning_rate", "-1"},
                           {"clip_norm", "1e99"},
                           {"lr_schedule", "cos"},
                           {"peer_timeout", "5"},
                           {"eval_every", ""}})
    EXPECT_TRUE(isRefused(setRunSetting(settings, key, text), fmt::format("train.{} must", key)));
  EXPECT_TRUE(isRefused(setRunSetting(settings, "step", "1"), "did you mean \"steps\""));
}

TEST(Settings, ReadAddresses) {
  EXPECT_EQ(must(parseAddress("[::1]:80")), (Address{"::1", 80}));
  EXPECT_EQ(must(parseAddress("[::1]:80")).text(), "[::1]:80");
  for (const char *text : {"host", ":80", "::1:80", "host:0", "host:65536", "tcp://host:80"})
    EXPECT_TRUE(isRefused(parseAddress(text), text));
}

TEST(Bundle, NoticesAChangeToAnyOfItsFiles) {
  sim::ToyJob job(1, 1);
  fs::path folder = job.bundleFolder(0);
  must(createFolder(folder / "program"));
  must(writeFile(folder / "program/kernels", "code"));
  job.writeBundles();
  for (const char *name : {"bundle.pb", "weights.safetensors", "program/kernels"}) {
    std::string original = must(readFile(folder / name)), changed = original;
    changed[changed.size() / 2] ^= 1;
    must(writeFile(folder / name, changed));
    EXPECT_TRUE(isRefused(readBundle(folder), fmt::format("{}: is damaged", name)));
    must(writeFile(folder / name, original));
    EXPECT_TRUE(readBundle(folder));
  }
}

TEST(Bundle, NamesAVersionThatItCannotRead) {
  sim::ScratchFolder folder;
  EXPECT_TRUE(isRefused(readBundle(folder.path), "has no bundle.pb"));
  proto::Bundle bundle;
  bundle.set_version(99);
  must(writeFile(folder / "bundle.pb", bundle.SerializeAsString()));
  EXPECT_TRUE(isRefused(readBundle(folder.path), "has bundle version 99"));
}

TEST(Bundle, IsOfAVersionThatTheFirstReleaseRefuses) {
  sim::ToyJob job(1, 1);
  job.writeBundles();
  EXPECT_GT(must(readBundle(job.bundleFolder(0))).version(), 1U);
}

TEST(Bundle, NeedsAnUpdateInEveryStep) {
  sim::ToyJob job(1, 1);
  auto withUpdates = [&](std::initializer_list<std::array<int64_t, 3>> updates) {
    proto::Bundle bundle = job.bundles[0];
    bundle.mutable_graphs()->RemoveLast();
    for (auto [first, last, period] : updates) {
      proto::Graph &graph = *bundle.add_graphs() = *job.bundles[0].graphs().rbegin();
      graph.set_first_step(first);
      graph.set_last_step(last);
      graph.set_period(period);
    }
    return checkBundle(bundle);
  };
  EXPECT_TRUE(withUpdates({{6, INT64_MAX, 0}, {0, 4, 0}, {5, 0, 0}}));
  EXPECT_TRUE(isRefused(withUpdates({{0, 4, 0}, {6, INT64_MAX, 0}}), "step 5 has none"));
  EXPECT_TRUE(isRefused(withUpdates({{1, 0, 0}}), "step 2 has none"));
  EXPECT_TRUE(isRefused(withUpdates({{0, 0, 2}}), "step 1 has none"));
  EXPECT_TRUE(isRefused(withUpdates({{0, 0, 0}, {5, 4, 0}}), "from step 5 to step 4"));
}

TEST(Bundle, RefusesEachBrokenRule) {
  sim::ToyJob job(3, 2);
  auto broken = [&](auto change) {
    proto::Bundle bundle = job.bundles[job.owner()];
    change(bundle, *bundle.mutable_graphs(0));
    return checkBundle(bundle);
  };
  EXPECT_TRUE(isRefused(broken([](auto &b, auto &) { b.clear_links(); }), "no links lead"));
  EXPECT_TRUE(isRefused(broken([](auto &b, auto &) { b.set_in_flight(0); }), "in_flight"));
  EXPECT_TRUE(isRefused(broken([](auto &b, auto &) { b.mutable_graphs()->RemoveLast(); }),
                        "one update graph"));
  EXPECT_TRUE(isRefused(broken([](auto &, auto &g) { g.mutable_stages(0)->add_operands(999); }),
                        "before it exists"));
  EXPECT_TRUE(isRefused(broken([](auto &, auto &g) { g.mutable_stages(0)->add_results(0); }),
                        "two sources"));
  EXPECT_TRUE(isRefused(broken([](auto &b, auto &) { b.mutable_variables(0)->set_role("lora_A"); }),
                        "of no weight"));
  EXPECT_TRUE(isRefused(broken([](auto &, auto &g) { g.add_sends(); }), "no stage's result"));
  EXPECT_TRUE(isRefused(broken([](auto &, auto &g) { g.mutable_values(0)->add_shape(1LL << 62); }),
                        "exceeds the limit"));
}

TEST(Bundle, RefusesACloudThatTheOthersCannotDoWithout) {
  auto withAway = [](sim::ToyJob &job, CloudId cloud) {
    job.allowAway(cloud, Seconds(5));
    return checkBundle(job.bundles[0]);
  };
  sim::ToyJob streams(1, 3, sim::Shape::Streams), paired(2, 2, sim::Shape::Paired), pipeline(3, 2);
  EXPECT_TRUE(withAway(streams, 1));
  streams.mirror(2, 0);
  EXPECT_TRUE(isRefused(withAway(streams, 2), "has a mirror"));
  EXPECT_TRUE(isRefused(withAway(streams, 0), "may be away too"));
  EXPECT_TRUE(isRefused(withAway(paired, 1), "its data is paired"));
  EXPECT_TRUE(isRefused(withAway(pipeline, 1 - pipeline.owner()), "another cloud's data"));
}

TEST(Bundle, RefusesDataSetsThatCannotBeToldApartOrPaired) {
  sim::ToyJob job(2, 2, sim::Shape::Paired);
  auto broken = [&](auto change) {
    proto::Bundle bundle = job.bundles[0];
    change(*bundle.mutable_further_data(0));
    return checkBundle(bundle);
  };
  EXPECT_TRUE(isRefused(broken([](auto &d) { d.set_name("../x"); }), "not a data set's name"));
  EXPECT_TRUE(isRefused(broken([](auto &d) { d.set_name("set0"); }), "two data sets"));
  EXPECT_TRUE(isRefused(broken([](auto &d) { d.set_paired_with(1); }), "paired with none"));
  EXPECT_TRUE(isRefused(broken([](auto &d) { d.mutable_train()->set_rows(99); }), "other rows"));
}

TEST(CarryOver, RefusesADamagedStart) {
  sim::ToyJob job(1, 1);
  job.writeBundles();
  sim::Simulator world(job, 1);
  world.startAll();
  ASSERT_TRUE(world.runToEnd());
  fs::path earlier = job.runFolder(0), bundle = job.bundleFolder(0);
  fs::path start = bundle / fmt::format("start/step-{}", job.settings.steps);
  auto run = must(RunFolder::open(job.folder / "new", job.bundles[0]));
  for (auto [file, message] : {std::pair("weights.safetensors", "has changed since it was saved"),
                               {"state.json", "holds no checkpoint of this bundle"}}) {
    must(must(EarlierRun::open({&earlier, 1})).carryInto(bundle));
    must(writeFile(start / file, "bit rot"));
    EXPECT_TRUE(isRefused(seedRun(bundle, job.bundles[0], *run), message));
    EXPECT_TRUE(run->checkpoints().list().empty());
  }
  must(must(EarlierRun::open({&earlier, 1})).carryInto(bundle));
  must(seedRun(bundle, job.bundles[0], *run));
  EXPECT_TRUE(run->checkpoints().verify(job.settings.steps));
}

TEST(Keys, AreKeptAndPrivate) {
  sim::ScratchFolder folder;
  std::string publicKey = must(ensureKey(folder / "a/key.pem"));
  EXPECT_TRUE(isPublicKeyText(publicKey));
  EXPECT_EQ(must(ensureKey(folder / "a/key.pem")), publicKey);
  EXPECT_NE(must(ensureKey(folder / "b/key.pem")), publicKey);
  EXPECT_EQ(fs::status(folder / "a/key.pem").permissions(),
            fs::perms::owner_read | fs::perms::owner_write);
  must(writeFile(folder / "notes", "not a key"));
  EXPECT_TRUE(isRefused(ensureKey(folder / "notes"), "Ed25519"));
}

TEST(RunFolder, NeverTakesOverAnotherRunsWork) {
  sim::ToyJob job(3, 2), other(4, 2);
  fs::path path = job.runFolder(0);
  // A folder in which nothing was trained is anyone's.
  must(RunFolder::open(path, other.bundles[0]));
  {
    auto run = must(RunFolder::open(path, job.bundles[0]));
    run->record(StepRecord{.step = 1});
    must(run->setMilestones({.commonStep = 1}));
    EXPECT_TRUE(isRefused(RunFolder::open(path, job.bundles[0]), "another neb-run"));
  }
  EXPECT_TRUE(isRefused(RunFolder::open(path, other.bundles[0]), "compile again with --from"));
  EXPECT_TRUE(isRefused(RunFolder::open(path, job.bundles[1]), "the run of cloud \"cloud0\""));
  EXPECT_TRUE(RunFolder::open(path, job.bundles[0]));
  fs::remove(path / "run.json");
  EXPECT_TRUE(isRefused(RunFolder::open(path, job.bundles[0]), "without a valid run.json"));
}

TEST(StepLog, DropsALineThatACrashCutShort) {
  sim::ScratchFolder folder;
  must(writeFile(folder / "log", "{\"step\":1}\n{\"step\":2}\n{\"step\":3}"));
  StepLog log(folder / "log");
  must(log.cutAfter(5));
  log.append("{\"step\":3}");
  EXPECT_EQ(must(readFile(folder / "log")), "{\"step\":1}\n{\"step\":2}\n{\"step\":3}\n");
  must(log.cutAfter(1));
  EXPECT_EQ(must(readFile(folder / "log")), "{\"step\":1}\n");
}

TEST(AtomicFile, LeavesTheOldFileUntilCommitted) {
  sim::ScratchFolder folder;
  must(writeFile(folder / "file", "old"));
  must(must(AtomicFile::create(folder / "file")).append(asBytes("new")));
  EXPECT_EQ(must(readFile(folder / "file")), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path), {}), 1);
}

TEST(Sha256, MatchesTheStandardsExample) {
  EXPECT_EQ(sha256("abc"), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

TEST(Safetensors, RefusesMalformedHeaders) {
  sim::ScratchFolder folder;
  auto openWith = [&](const std::string &header) {
    uint64_t length = header.size();
    must(writeFile(folder / "file", std::string(asText(std::as_bytes(std::span(&length, 1)))) +
                                        header + "12345678"));
    return SafetensorsFile::open(folder / "file");
  };
  auto openEntry = [&](const char *dtype, const char *shape, const char *offsets) {
    return openWith(fmt::format(R"({{"x":{{"dtype":"{}","shape":[{}],"data_offsets":[{}]}}}})",
                                dtype, shape, offsets));
  };
  EXPECT_EQ(asText(must(openEntry("I16", "2", "4,8")).find("x")->bytes), "5678");
  EXPECT_TRUE(isRefused(openWith("[]"), "not a JSON object"));
  EXPECT_TRUE(isRefused(openWith(R"({"x":1})"), "lacks a valid dtype"));
  EXPECT_TRUE(isRefused(openEntry("F32", "-2", "0,8"), "lacks a valid dtype"));
  EXPECT_TRUE(isRefused(openEntry("C64", "1", "0,8"), "has type C64"));
  EXPECT_TRUE(isRefused(openEntry("F32", "3", "0,8"), "does not fill"));
  EXPECT_TRUE(isRefused(openEntry("F32", "4611686018427387904", "0,0"), "does not fill"));
  EXPECT_TRUE(isRefused(openEntry("F32", "3", "0,12"), "cut short"));
}

template <typename To, typename From>
To converted(DType from, From value, DType to) {
  To result{};
  convertElements(from, std::as_bytes(std::span(&value, 1)), to,
                  std::as_writable_bytes(std::span(&result, 1)));
  return result;
}

TEST(Elements, ShortFloatsRoundTripAndRoundToEven) {
  for (DType dtype : {DType::F16, DType::BF16}) {
    for (int bits = 0; bits <= 0xffff; ++bits) {
      auto wide = converted<float>(dtype, uint16_t(bits), DType::F32);
      ASSERT_TRUE(std::isnan(wide) || converted<uint16_t>(DType::F32, wide, dtype) == bits) << bits;
    }
  }
  EXPECT_EQ(converted<float>(DType::F16, uint16_t{0x7bff}, DType::F32), 65504);
  EXPECT_EQ(converted<float>(DType::BF16, uint16_t{0xc049}, DType::F32), -3.140625);
  EXPECT_EQ(converted<uint16_t>(DType::F32, 2049.F, DType::F16), 0x6800);
  EXPECT_EQ(converted<uint16_t>(DType::F32, 2051.F, DType::F16), 0x6802);
  EXPECT_EQ(converted<uint16_t>(DType::F32, 1e30F, DType::F16), 0x7c00);
}

} // namespace
} // namespace neb
