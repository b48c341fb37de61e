#include "frontends/job/Table.h"

#include "support/Names.h"

#include <fmt/format.h>

namespace neb::job {
namespace {

const Json &emptyTable() {
  static const Json empty = Json::object();
  return empty;
}

std::string describeValue(const Json &value) {
  if (value.is_null())
    return "a date or time";
  if (value.is_object())
    return "a table";
  return value.is_number_float() ? fmt::format("{:#}", value.get<double>()) : value.dump();
}

} // namespace

std::string locate(const Locations &locations, std::string_view key) {
  while (!key.empty() && !locations.contains(key)) {
    size_t dot = key.rfind('.');
    key = key.substr(0, dot == std::string_view::npos ? 0 : dot);
  }
  return locations.find(key)->second;
}

bool Interval::contains(double value) const {
  return (excludesLeast ? value > least : value >= least) &&
         (excludesMost ? value < most : value <= most);
}

std::string Interval::describe() const {
  std::string text = fmt::format("a number {} {}", excludesLeast ? "above" : "of at least", least);
  if (most < std::numeric_limits<double>::max())
    text += fmt::format(" and {} {}", excludesMost ? "below" : "at most", most);
  return text;
}

Table::Table(Reading &reading, const Json *values, std::string key)
    : reading(reading), values(values), key(std::move(key)) {}

Table::~Table() {
  std::vector<std::string> named;
  for (const auto &[name, value] : values->items())
    named.push_back(name);
  // Removing a misspelt key would leave the real one in force.
  std::string prefix = keyOf("");
  for (const std::string &removed : reading.document.removed)
    if (removed.starts_with(prefix))
      named.push_back(
          removed.substr(prefix.size(), removed.find('.', prefix.size()) - prefix.size()));
  for (const std::string &name : named) {
    if (reading.firstUnknownKey || std::ranges::count(declared, name) > 0)
      continue;
    std::string hint = suggestNearest(name, declared);
    if (hint.empty())
      hint = fmt::format("; the keys here are {}", fmt::join(declared, ", "));
    reading.firstUnknownKey =
        badInput("{}: unknown key \"{}\"{}{}", locate(reading.document.locations, keyOf(name)),
                 name, key.empty() ? "" : " in " + key, hint)
            .value();
  }
}

std::string Table::keyOf(std::string_view name) const {
  return key.empty() ? std::string(name) : fmt::format("{}.{}", key, name);
}

void Table::record(std::string_view name, Json value) {
  std::string pointer = "/" + keyOf(name);
  std::ranges::replace(pointer, '.', '/');
  reading.resolved[Json::json_pointer(pointer)] = std::move(value);
}

void Table::fail(std::string_view name, const std::string &message) {
  if (!reading.firstError)
    reading.firstError =
        badInput("{}: {}", locate(reading.document.locations, keyOf(name)), message).value();
}

void Table::reject(std::string_view name, std::string_view expected, std::string_view hint) {
  fail(name, fmt::format("{} must be {}, not {}{}", keyOf(name), expected,
                         describeValue(*values->find(name)), hint));
}

const Json *Table::raw(std::string_view name) {
  auto found = values->find(name);
  const Json *value = found == values->end() ? nullptr : &*found;
  if (std::ranges::count(declared, name) == 0) {
    declared.emplace_back(name);
    record(name, value ? *value : Json());
  }
  return value;
}

Table Table::table(std::string_view name) {
  const Json *value = raw(name);
  if (value && !value->is_object())
    reject(name, "a table");
  record(name, Json::object());
  return {reading, value && value->is_object() ? value : &emptyTable(), keyOf(name)};
}

size_t Table::entries(std::string_view name) {
  const Json *value = raw(name);
  record(name, Json::array());
  if (!value)
    return 0;
  if (value->is_array() && std::ranges::all_of(*value, &Json::is_object))
    return value->size();
  fail(name, fmt::format("write each {0} under its own [[{0}]], with double brackets", name));
  return 0;
}

Table Table::entry(std::string_view name, size_t index) {
  return {reading, &(*values->find(name))[index], fmt::format("{}.{}", keyOf(name), index)};
}

std::optional<std::string> Table::text(std::string_view name) {
  const Json *value = raw(name);
  if (!value)
    return std::nullopt;
  if (value->is_string() && !value->get_ref<const std::string &>().empty())
    return value->get<std::string>();
  auto typed = reading.document.overrideText.find(keyOf(name));
  if (typed != reading.document.overrideText.end() && (value->is_number() || value->is_boolean())) {
    record(name, typed->second);
    return typed->second;
  }
  reject(name, value->is_string() ? "some text" : "text in quotes");
  return std::nullopt;
}

std::vector<std::string> Table::texts(std::string_view name) {
  std::vector<std::string> list;
  const Json *value = raw(name);
  if (value && !value->is_array()) {
    if (std::optional<std::string> single = text(name))
      list.push_back(*single);
  } else if (value && !std::ranges::all_of(*value, &Json::is_string)) {
    reject(name, "a list of texts in quotes");
  } else if (value) {
    list = value->get<std::vector<std::string>>();
  }
  record(name, list);
  return list;
}

bool Table::flag(std::string_view name, bool fallback) {
  const Json *value = raw(name);
  if (value && value->is_boolean())
    return value->get<bool>();
  if (value)
    reject(name, "true or false");
  record(name, fallback);
  return fallback;
}

std::optional<int64_t> Table::integer(std::string_view name, int64_t least, int64_t most) {
  const Json *value = raw(name);
  if (!value)
    return std::nullopt;
  if (!value->is_number_integer() || value->get<int64_t>() < least)
    reject(name, fmt::format("a whole number of at least {}", least));
  else if (value->get<int64_t>() > most)
    reject(name, fmt::format("at most {}", most));
  else
    return value->get<int64_t>();
  return std::nullopt;
}

std::vector<int64_t> Table::integers(std::string_view name, int64_t least) {
  const Json *value = raw(name);
  if (!value)
    return {};
  auto fits = [&](const Json &item) {
    return item.is_number_integer() && item >= least && item <= kLargestCount;
  };
  if (value->is_array() && !value->empty() && std::ranges::all_of(*value, fits))
    return value->get<std::vector<int64_t>>();
  reject(name, fmt::format("a list of whole numbers of at least {}", least));
  return {};
}

std::optional<double> Table::number(std::string_view name, Interval range) {
  const Json *value = raw(name);
  if (!value)
    return std::nullopt;
  if (value->is_number() && range.contains(value->get<double>()))
    return value->get<double>();
  reject(name, range.describe());
  return std::nullopt;
}

std::optional<size_t> Table::choice(std::string_view name,
                                    const std::vector<std::string_view> &options) {
  std::optional<std::string> value = text(name);
  if (!value)
    return std::nullopt;
  if (auto found = std::ranges::find(options, *value); found != options.end())
    return found - options.begin();
  std::vector<std::string> candidates(options.begin(), options.end());
  reject(name, fmt::format("one of {}", fmt::join(options, ", ")),
         suggestNearest(*value, candidates));
  return std::nullopt;
}

int64_t Table::integerOr(std::string_view name, int64_t fallback, int64_t least, int64_t most) {
  int64_t value = integer(name, least, most).value_or(fallback);
  record(name, value);
  return value;
}

double Table::numberOr(std::string_view name, double fallback, Interval range) {
  double value = number(name, range).value_or(fallback);
  record(name, value);
  return value;
}

std::string Table::textOr(std::string_view name, std::string_view fallback) {
  std::string value = text(name).value_or(std::string(fallback));
  record(name, value);
  return value;
}

} // namespace neb::job
