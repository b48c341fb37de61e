// A folder of its own for each test, with a job in it.
#pragma once

#include "frontends/job/Job.h"
#include "support/Files.h"

#include <gmock/gmock.h>

#include <cstdlib>

namespace neb::job {

constexpr std::string_view kOneCloud = R"([model]
source = "model.onnx"
loss = "cross_entropy"
[data]
train = "train.safetensors"
)";

constexpr std::string_view kTwoClouds = R"([[cloud]]
name = "home"
[[cloud]]
name = "rented"
[[link]]
between = ["home", "rented"]
)";

class JobFixture : public testing::Test {
protected:
  using Overrides = std::vector<std::string>;

  JobFixture() {
    std::string name = testing::TempDir() + "nebula-XXXXXX";
    folder = mkdtemp(name.data());
  }
  ~JobFixture() override { std::filesystem::remove_all(folder); }

  Result<Job> read(std::string_view text, const Overrides &overrides = {}) const {
    NEB_TRY(writeFile(folder / "job.toml", text));
    return readJob(folder / "job.toml", overrides);
  }

  Result<Job> readTwoClouds(const Overrides &overrides = {}) const {
    return read(fmt::format("{}{}", kOneCloud, kTwoClouds), overrides);
  }

  /// The message of a fault in the user's input, with paths relative to the folder.
  template <typename T>
  std::string faultOf(const Result<T> &result) const {
    if (result || result.error().status != ExitStatus::BadInput)
      return "no fault in the input";
    std::string message = result.error().message;
    std::string prefix = folder.string() + "/";
    for (size_t at = 0; (at = message.find(prefix)) != std::string::npos;)
      message.erase(at, prefix.size());
    return message;
  }

  std::filesystem::path folder;
};

} // namespace neb::job
