// Reading and writing the JSON files of a run folder.
#pragma once

#include "support/Files.h"

#include <nlohmann/json.hpp>

#include <optional>

namespace neb {

using Json = nlohmann::ordered_json;

/// Null if the file is missing, oversized or not JSON.
inline Json readJson(const std::filesystem::path &path) {
  constexpr size_t kMaxBytes = size_t{64} << 20; // state.json may name many thousands of classes.
  Result<std::string> text = readFile(path, kMaxBytes);
  Json json = text ? Json::parse(*text, nullptr, false) : Json();
  return json.is_object() ? std::move(json) : Json();
}

inline std::string printJsonFile(const Json &json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

inline Status writeJson(const std::filesystem::path &path, const Json &json) {
  return writeFile(path, printJsonFile(json));
}

/// The member `key` of `json`, if it is there and is a `T`.
template <typename T>
std::optional<T> member(const Json &json, const char *key) {
  auto found = json.find(key);
  if (found == json.end())
    return std::nullopt;
  bool matches = std::is_same_v<T, std::string> ? found->is_string()
                 : std::is_same_v<T, bool>      ? found->is_boolean()
                 : std::is_integral_v<T>        ? found->is_number_integer()
                                                : found->is_number();
  return matches ? std::optional(found->get<T>()) : std::nullopt;
}

} // namespace neb
