#include "frontends/job/Manifest.h"

#include "frontends/job/Document.h"
#include "support/Safetensors.h"

#include <charconv>

namespace neb::job {
namespace {

constexpr int kManifestVersion = 1;

Result<TensorSummary> parseTensor(const Json &entry, int64_t rows) {
  std::optional<DType> dtype = parseDType(entry.at("dtype").get<std::string>());
  if (!dtype)
    return badInput("has the unknown type {}", entry.at("dtype").dump());
  TensorSummary tensor{{*dtype, entry.at("shape").get<std::vector<int64_t>>()}};
  if (tensor.spec.shape.empty() || tensor.spec.shape[0] != rows || !checkedBytes(tensor.spec))
    return badInput("is {}, but the split has {} rows", describe(tensor.spec), rows);
  for (auto [key, bound] : {std::pair{"min", &tensor.min}, {"max", &tensor.max}})
    if (entry.contains(key) && !entry[key].is_null())
      *bound = entry[key].get<int64_t>();
  return tensor;
}

Result<Histogram> parseHistogram(const Json &entry, int64_t rows) {
  Histogram histogram;
  int64_t left = rows;
  for (const auto &[text, value] : entry.items()) {
    int32_t length = -1;
    std::from_chars(text.data(), text.data() + text.size(), length);
    auto count = value.get<int64_t>();
    if (length < 0 || count < 0 || count > left)
      return badInput("count {} rows of length {}, in a split of {}", count, text, rows);
    left -= count;
    if (count > 0)
      histogram[length] += count;
  }
  if (left != 0)
    return badInput("count {} rows, but the split has {}", rows - left, rows);
  return histogram;
}

Result<Split> parseSplit(const Json &splits, const std::string &name, const std::string &path) {
  const Json &entry = splits.at(name);
  Split split{.origin = fmt::format("{}: the {} split", path, name),
              .file = entry.at("file"),
              .sha256 = entry.at("sha256"),
              .rows = entry.at("rows")};
  if (split.rows < 1)
    return badInput("{} has no rows", split.origin);
  if (split.file.starts_with('.') || split.file.empty() || split.file == kManifestFile ||
      split.file.find('/') != std::string::npos)
    return badInput("{} names \"{}\", which is not a data file beside the manifest", split.origin,
                    split.file);
  for (const auto &[key, value] : entry.at("tensors").items()) {
    Result<TensorSummary> tensor = parseTensor(value, split.rows);
    if (!tensor)
      return badInput("{}: tensor \"{}\" {}", split.origin, key, tensor.error().message);
    split.tensors[key] = *tensor;
  }
  Json lengths = entry.value("lengths", Json::object());
  for (const auto &[axis, value] : lengths.items()) {
    Result<Histogram> histogram = parseHistogram(value, split.rows);
    if (!histogram)
      return badInput("{}: the lengths along \"{}\" {}", split.origin, axis,
                      histogram.error().message);
    split.lengths[axis] = *histogram;
  }
  return split;
}

Status parseMasking(const Json &entry, Split &split) {
  Masking masking{entry.at("probability"), entry.at("mask_id"), entry.at("vocabulary")};
  auto maskable = split.tensors.find(kMaskable);
  if (maskable == split.tensors.end())
    return badInput("{} has no tensor \"{}\", which masking needs", split.origin, kMaskable);
  if (masking.probability <= 0 || masking.probability > 1 || masking.maskId < 0 ||
      masking.vocabulary < 1 || std::max(masking.maskId, masking.vocabulary) > INT32_MAX)
    return badInput("{} cannot be masked by {}; prepare the data again", split.origin,
                    entry.dump());
  maskable->second.masking = masking;
  return {};
}

Result<Manifest> parseManifest(const Json &root, const std::string &path) {
  if (root.at("version") != kManifestVersion)
    return badInput("{}: has version {}, and this release reads version {}; prepare the data again",
                    path, root.at("version").dump(), kManifestVersion);
  const Json &splits = root.at("splits");
  Manifest manifest;
  NEB_ASSIGN(manifest.train, parseSplit(splits, "train", path));
  if (Json::json_pointer masking("/preparation/masking"); root.contains(masking))
    NEB_TRY(parseMasking(root[masking], manifest.train));
  if (splits.contains("eval") && !splits["eval"].is_null()) {
    NEB_ASSIGN(manifest.eval, parseSplit(splits, "eval", path));
  }
  return manifest;
}

Json toJson(const Split &split) {
  Json tensors = Json::object();
  for (const auto &[name, tensor] : split.tensors) {
    tensors[name] = {{"dtype", dtypeName(tensor.spec.dtype)}, {"shape", tensor.spec.shape}};
    if (tensor.min && tensor.max)
      tensors[name].update({{"min", *tensor.min}, {"max", *tensor.max}});
  }
  Json lengths = Json::object();
  for (const auto &[axis, histogram] : split.lengths)
    for (auto [length, count] : histogram)
      lengths[axis][std::to_string(length)] = count;
  return {{"file", split.file},
          {"rows", split.rows},
          {"sha256", split.sha256},
          {"tensors", tensors},
          {"lengths", lengths}};
}

} // namespace

std::vector<const Split *> Manifest::splits() const {
  if (eval)
    return {&train, &*eval};
  return {&train};
}

Result<Manifest> readManifest(const std::filesystem::path &folder) {
  std::filesystem::path path = folder / kManifestFile;
  std::error_code error;
  if (!std::filesystem::exists(path, error))
    return badInput("{}: has no {}; name a folder that `nebula prepare` wrote", folder.string(),
                    kManifestFile);
  NEB_ASSIGN(std::string text, readFile(path));
  try {
    return parseManifest(Json::parse(text), path.string());
  } catch (const Json::exception &fault) {
    std::string_view cause = fault.what();
    return badInput("{}: is damaged ({}); prepare the data again", path.string(),
                    cause.substr(cause.find(' ') + 1));
  }
}

std::string printManifest(const Manifest &manifest) {
  Json root = {{"version", kManifestVersion},
               {"splits", {{"train", toJson(manifest.train)}}},
               {"label_names", nullptr},
               {"preparation", Json::object()}};
  if (manifest.eval)
    root["splits"]["eval"] = toJson(*manifest.eval);
  return root.dump(2) + "\n";
}

} // namespace neb::job
