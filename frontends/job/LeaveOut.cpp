// `--set cloud.NAME=`: the job as it would be written without one of its clouds.
#include "frontends/job/Document.h"

#include <algorithm>
#include <charconv>
#include <functional>
#include <optional>

namespace neb::job {
namespace {

/// What `key` is called once the entry at `index` of the list `list` is gone. Nothing if it was in
/// that entry.
std::optional<std::string> renumbered(const std::string &key, const std::string &list,
                                      size_t index) {
  if (!key.starts_with(list + "."))
    return key;
  size_t position = 0;
  auto [rest, error] =
      std::from_chars(key.data() + list.size() + 1, key.data() + key.size(), position);
  if (error != std::errc() || position < index)
    return key;
  if (position == index)
    return std::nullopt;
  return fmt::format("{}.{}{}", list, position - 1, rest);
}

/// Later entries keep their places in the file, so that errors still name the right lines.
void eraseEntry(Document &document, const std::string &list, size_t index) {
  document.root[list].erase(index);
  auto renumber = [&](auto &byKey) {
    for (const auto &[key, value] : std::exchange(byKey, {}))
      if (std::optional<std::string> now = renumbered(key, list, index))
        byKey.emplace(*now, value);
  };
  renumber(document.locations);
  renumber(document.overrideText);
  for (const std::string &key : std::exchange(document.removed, {}))
    if (std::optional<std::string> now = renumbered(key, list, index))
      document.removed.push_back(*now);
}

/// The value of a table's key, or null. The job has not been checked yet, so any type may be wrong.
Json valueOf(const Json &table, const char *key) {
  return table.contains(key) ? table[key] : Json();
}

/// The tables of `[[list]]`, or the one of `[list]`.
std::span<Json> tablesOf(Json &root, const char *list) {
  if (!root.contains(list))
    return {};
  Json &value = root[list];
  return value.is_array() ? std::span(value.get_ref<Json::array_t &>()) : std::span(&value, 1);
}

void eraseEntriesIf(Document &document, const char *list,
                    const std::function<bool(const Json &)> &condition) {
  if (!valueOf(document.root, list).is_array())
    return;
  for (size_t index = document.root[list].size(); index > 0; --index)
    if (condition(document.root[list][index - 1]))
      eraseEntry(document, list, index - 1);
}

/// Whether a value is `name`, or a list that has it.
bool mentions(const Json &value, const Json &name) {
  return std::find(value.begin(), value.end(), name) != value.end();
}

void eraseMention(Json &table, const char *key, const Json &name) {
  if (!mentions(valueOf(table, key), name))
    return;
  if (table[key].is_array())
    std::erase(table[key].get_ref<Json::array_t &>(), name);
  else
    table.erase(key);
}

} // namespace

Status leaveCloudOut(Document &document, size_t index) {
  Json &root = document.root;
  const Json name = valueOf(root["cloud"][index], "name");
  auto isItsOwn = [&](const Json &data) {
    return data.contains("cloud") ? data["cloud"] == name : index == 0;
  };
  if (valueOf(valueOf(root, "train"), "strategy") == "data")
    eraseEntriesIf(document, "data", isItsOwn);
  // Or else the rows would pass to whichever cloud came next.
  if (std::ranges::any_of(tablesOf(root, "data"), isItsOwn))
    return badInput("the job cannot do without this cloud, which owns the data");

  eraseEntry(document, "cloud", index);
  eraseEntriesIf(document, "link",
                 [&](const Json &link) { return mentions(valueOf(link, "between"), name); });
  if (std::ranges::any_of(tablesOf(root, "cloud"),
                          [&](const Json &cloud) { return valueOf(cloud, "site") == name; }))
    return badInput("the job cannot do without this cloud, which other clouds have as their site");
  for (Json &cloud : tablesOf(root, "cloud"))
    eraseMention(cloud, "mirror_to", name);
  for (Json &data : tablesOf(root, "data"))
    for (const char *key : {"trust", "share_with"})
      eraseMention(data, key, name);
  // Cuts without a route are for one through all clouds.
  if (Json route = valueOf(valueOf(root, "partition"), "clouds");
      route.is_null() || mentions(route, name))
    root.erase("partition");
  return {};
}

} // namespace neb::job
