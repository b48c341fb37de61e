#include "frontends/job/Document.h"

#include <toml++/toml.h>

#include <fstream>
#include <sstream>

namespace neb::job {
namespace {

constexpr size_t kMaxJobBytes = size_t{1} << 20;
constexpr size_t kMaxKeyParts = 16;

/// Pairs of keys of which a job gives one, so that setting either replaces the other.
constexpr std::pair<std::string_view, std::string_view> kAlternatives[] = {
    {"train.steps", "epochs"},
    {"train.epochs", "steps"},
    {"data.eval", "eval_fraction"},
    {"data.eval_fraction", "eval"}};

std::string joinKey(const std::string &parent, std::string_view child) {
  return parent.empty() ? std::string(child) : fmt::format("{}.{}", parent, child);
}

Json convert(const toml::node &node, const std::string &key, Locations &locations) {
  if (const auto &file = node.source().path; file && !key.empty())
    locations[key] = fmt::format("{}:{}", *file, node.source().begin.line);
  if (const toml::table *table = node.as_table()) {
    Json object = Json::object();
    for (const auto &[name, child] : *table)
      object[std::string(name.str())] = convert(child, joinKey(key, name.str()), locations);
    return object;
  }
  if (const toml::array *array = node.as_array()) {
    Json list = Json::array();
    for (const toml::node &child : *array)
      list.push_back(convert(child, joinKey(key, std::to_string(list.size())), locations));
    return list;
  }
  if (node.is_integer())
    return *node.value<int64_t>();
  if (node.is_floating_point())
    return *node.value<double>();
  if (node.is_boolean())
    return *node.value<bool>();
  if (node.is_string())
    return *node.value<std::string>();
  // No key takes a date or a time, and none accepts null.
  return nullptr;
}

std::vector<std::string> split(const std::string &text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream >> std::ws, part, separator);)
    parts.push_back(part.erase(part.find_last_not_of(' ') + 1));
  return parts;
}

/// The line of a dotted key with too many parts. toml++ would follow it until the stack ends.
std::optional<size_t> findLongKey(std::string_view text) {
  size_t line = 1, parts = 1;
  char closer = 0; // What ends the string or the comment that is open.
  for (size_t at = 0; at < text.size(); ++at) {
    char letter = text[at];
    if (letter == '\n')
      std::tie(line, parts, closer) = std::tuple(line + 1, 1, 0);
    else if (closer == '"' && letter == '\\')
      ++at;
    else if (closer)
      closer = letter == closer ? '\0' : closer;
    else if (letter == '"' || letter == '\'' || letter == '#')
      closer = letter == '#' ? '\n' : letter;
    else if (letter == '=' || letter == ',')
      parts = 1;
    else if (letter == '.' && ++parts > kMaxKeyParts)
      return line;
  }
  return std::nullopt;
}

/// A shell strips quotes, so what is not TOML is text, and `[a, b]` is a list of texts.
Json parseOverrideValue(const std::string &text) {
  if (findLongKey(text))
    return text;
  try {
    toml::table table = toml::parse("value = " + text);
    Locations unused;
    return convert(*table.get("value"), "", unused);
  } catch (const toml::parse_error &) {
    if (text.starts_with('[') && text.ends_with(']'))
      return split(text.substr(1, text.size() - 2), ',');
    return text;
  }
}

/// The position in `list` of the table that `selector` means, by its name or its number.
Result<size_t> findEntry(const Json &list, const std::string &listKey,
                         const std::string &selector) {
  std::vector<std::string> names;
  for (const Json &entry : list) {
    bool named = entry.is_object() && entry.contains("name") && entry["name"].is_string();
    names.push_back(named ? entry["name"].get<std::string>() : std::to_string(names.size()));
  }
  if (auto found = std::ranges::find(names, selector); found != names.end())
    return found - names.begin();
  for (size_t index = 0; index < list.size(); ++index)
    if (selector == std::to_string(index))
      return index;
  return badInput("the job has no {} \"{}\"; it has {}", listKey, selector,
                  names.empty() ? "none" : Json(names).dump());
}

Status applyOverride(Document &document, const std::string &assignment) {
  size_t equals = assignment.find('=');
  std::vector<std::string> parts = split(assignment.substr(0, equals), '.');
  if (equals == std::string::npos || parts.size() < 2 || parts.size() > kMaxKeyParts)
    return badInput("write SECTION.KEY=VALUE, as in train.steps=10 or cloud.home.threads=2");
  if (parts[0] == "link" && !document.root.contains("link"))
    document.root["link"] = Json::array();
  std::string text = assignment.substr(equals + 1);
  if (parts.size() == 2 && parts[0] == "cloud" && text.empty() &&
      document.root["cloud"].is_array()) {
    NEB_ASSIGN(size_t index, findEntry(document.root["cloud"], parts[0], parts[1]));
    return leaveCloudOut(document, index);
  }

  Json *parent = nullptr;
  Json *value = &document.root;
  // Removing a key adds none of the tables around it, since `lora = {}` has a meaning.
  Json absent = Json::object();
  std::string key;
  for (const std::string &part : parts) {
    parent = value;
    if (parent->is_array()) {
      NEB_ASSIGN(size_t index, findEntry(*parent, key, part));
      value = &(*parent)[index];
      key = joinKey(key, std::to_string(index));
    } else if (parent->is_object() || parent->is_null()) {
      value = text.empty() && !parent->contains(part) ? &absent : &(*parent)[part];
      key = joinKey(key, part);
    } else {
      return badInput("{} is a single value and has no key \"{}\"", key, part);
    }
    if (value != &absent)
      document.locations.try_emplace(key, "--set " + assignment);
  }

  std::erase_if(document.locations,
                [&](const auto &entry) { return entry.first.starts_with(key + "."); });
  document.locations[key] = "--set " + assignment;
  std::erase(document.removed, key);
  if (text.empty() && parent->is_object()) {
    parent->erase(parts.back());
    document.removed.push_back(key);
    return {};
  }
  *value = parseOverrideValue(text);
  document.overrideText[key] = text;
  for (auto [given, other] : kAlternatives)
    if (key == given && parent->is_object())
      parent->erase(std::string(other));
  return {};
}

bool isUtf8(const std::string &text) {
  auto dump = [&](Json::error_handler_t handler) {
    return Json(text).dump(-1, ' ', false, handler);
  };
  return dump(Json::error_handler_t::ignore) == dump(Json::error_handler_t::replace);
}

} // namespace

Result<Document> loadDocument(const std::filesystem::path &file,
                              std::span<const std::string> overrides) {
  std::error_code error;
  if (std::filesystem::is_directory(file, error))
    return badInput("{}: this is a folder; name the job's .toml file", file.string());
  std::ifstream stream(file, std::ios::binary);
  if (!stream)
    return badInput("{}: cannot read the job file: {}", file.string(), std::strerror(errno));
  std::string text(kMaxJobBytes + 1, '\0');
  text.resize(stream.read(text.data(), std::ssize(text)).gcount());
  if (text.size() > kMaxJobBytes)
    return badInput("{}: is larger than any job ({} bytes); name the job's .toml file",
                    file.string(), kMaxJobBytes);

  if (std::optional<size_t> line = findLongKey(text))
    return badInput("{}:{}: this key has more than {} parts; no key of a job has so many",
                    file.string(), *line, kMaxKeyParts);

  Document document;
  document.locations[""] = file.string();
  try {
    document.root = convert(toml::parse(text, file.string()), "", document.locations);
  } catch (const toml::parse_error &fault) {
    return badInput("{}:{}: this is not valid TOML: {}", file.string(), fault.source().begin.line,
                    fault.description());
  }
  if (!document.root.contains("cloud"))
    document.root["cloud"] = Json::array({Json{{"name", kDefaultCloud}}});

  for (const std::string &assignment : overrides) {
    if (!isUtf8(assignment))
      return badInput("--set {}: this is not UTF-8 text", assignment);
    if (Status applied = applyOverride(document, assignment); !applied)
      return badInput("--set {}: {}", assignment, applied.error().message);
  }
  return document;
}

} // namespace neb::job
