// The keys that name files, folders, and what lies on the hub.
#include "frontends/job/Sections.h"

#include <glob.h>

namespace neb::job {
namespace {

namespace fs = std::filesystem;

bool exists(const fs::path &path) {
  std::error_code error;
  return fs::exists(path, error);
}

std::string escapeGlob(const std::string &text) {
  std::string escaped;
  for (char letter : text) {
    if (std::string_view("*?[\\").find(letter) != std::string_view::npos)
      escaped += '\\';
    escaped += letter;
  }
  return escaped;
}

/// A pattern that matches nothing stays as it is: the files may be in another cloud.
std::vector<fs::path> expandGlob(const fs::path &folder, const std::string &pattern) {
  fs::path literal = resolvePath(folder, pattern);
  if (job::exists(literal))
    return {literal};
  glob_t matches{};
  std::vector<fs::path> files{literal};
  if (glob(resolvePath(escapeGlob(folder), pattern).c_str(), 0, nullptr, &matches) == 0)
    files.assign(matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
  globfree(&matches);
  return files;
}

/// Returns the number of files that each entry stands for. Those of a `dataset` are its splits.
std::vector<size_t> readFiles(Table &table, std::string_view name, const fs::path &folder,
                              std::vector<fs::path> &files) {
  std::vector<std::string> entries = table.texts(name);
  if (entries.empty() && table.has("dataset") && name == "train")
    entries.emplace_back("train");
  std::vector<size_t> counts;
  for (const std::string &entry : entries) {
    auto found = table.has("dataset") ? std::vector<fs::path>{entry} : expandGlob(folder, entry);
    counts.push_back(found.size());
    files.insert(files.end(), found.begin(), found.end());
  }
  table.record(name, std::vector<std::string>(files.begin(), files.end()));
  return counts;
}

void checkFiles(Table &table, const Data &data) {
  if (data.train.empty() && data.prepared.empty())
    table.fail("train", "the job needs data.train, the file or files to train on");
  if (!data.eval.empty() && data.evalFraction)
    table.fail("eval_fraction", "give either data.eval or data.eval_fraction, not both");
  for (auto [name, files] : {std::pair{"train", &data.train}, {"eval", &data.eval}})
    for (const fs::path &file : *files)
      if (!data.train.empty() && (file.extension() == ".safetensors") != data.isTensors())
        table.fail(name, fmt::format("the data mixes text and tensors ({} and {}); use one kind",
                                     data.train[0].filename().string(), file.filename().string()));
}

/// Records each weight with the number of files that share it.
void readMix(Table &table, std::span<const size_t> counts) {
  const Json *weights = table.raw("mix");
  if (!weights)
    return;
  auto isWeight = [](const Json &weight) {
    return weight.is_number() && kPositive.contains(weight);
  };
  if (!weights->is_array() || weights->size() != counts.size() ||
      !std::ranges::all_of(*weights, isWeight))
    return table.reject(
        "mix",
        fmt::format("a number above 0 for each of the {} entries of data.train", counts.size()));
  Json parts = Json::array();
  for (size_t count : counts)
    parts.push_back({{"files", count}, {"weight", (*weights)[parts.size()]}});
  table.record("mix", parts);
}

} // namespace

fs::path readSource(Table &table, std::string_view name, const fs::path &folder) {
  std::optional<std::string> source = table.text(name);
  if (!source)
    return {};
  fs::path path = resolvePath(folder, *source);
  bool isPath = source->ends_with(".onnx") || source->find_first_of("./~") == 0;
  if (!isPath && !job::exists(path))
    return {};
  table.record(name, path.string());
  return path;
}

void readRowSources(Table &table, const fs::path &folder, Data &data) {
  std::vector<size_t> counts = readFiles(table, "train", folder, data.train);
  readFiles(table, "eval", folder, data.eval);
  data.evalFraction = table.number("eval_fraction", kFraction);
  if (std::optional<std::string> prepared = table.text("prepared")) {
    data.prepared = resolvePath(folder, *prepared);
    table.record("prepared", data.prepared.string());
  }
  checkFiles(table, data);
  readMix(table, counts);
  readSource(table, "dataset", folder);
  for (std::string_view name : {"subset", "revision"})
    if (table.text(name) && !table.has("dataset"))
      table.fail(name, fmt::format("{} is for data.dataset; remove it", table.keyOf(name)));
}

} // namespace neb::job
