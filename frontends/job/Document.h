// The job file as a tree of untyped values, each of which remembers where it was written.
#pragma once

#include "support/Error.h"

#include <nlohmann/json.hpp>

#include <filesystem>
#include <map>
#include <span>
#include <string>

namespace neb::job {

using Json = nlohmann::ordered_json;

/// Maps keys such as `data.label` and `cloud.1.threads` to places such as `job.toml:12`.
using Locations = std::map<std::string, std::string, std::less<>>;

/// The name of the cloud of a job that lists none.
constexpr std::string_view kDefaultCloud = "local";

struct Document {
  Json root = Json::object();
  /// The empty key stands for the file as a whole.
  Locations locations;
  /// What followed `=` in each `--set`, so that `model.revision=1234` can still be text.
  std::map<std::string, std::string> overrideText;
  /// The keys that `--set KEY=` removed, whether or not the job had them.
  std::vector<std::string> removed;
};

/// For `--set cloud.NAME=`: removes the cloud at `index`, its links and every other mention of it.
Status leaveCloudOut(Document &document, size_t index);

/// Parses a TOML file and applies `overrides`, each of the form `train.steps=10`.
Result<Document> loadDocument(const std::filesystem::path &file,
                              std::span<const std::string> overrides);

} // namespace neb::job
