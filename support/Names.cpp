#include "support/Names.h"

#include <fnmatch.h>

#include <algorithm>
#include <numeric>
#include <vector>

namespace neb {
namespace {

size_t editDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

} // namespace

bool matchesPattern(std::string_view pattern, std::string_view name) {
  if (pattern.ends_with('.'))
    pattern.remove_suffix(1);
  std::string glob = "*." + std::string(pattern) + ".*";
  std::string dotted = "." + std::string(name) + ".";
  return fnmatch(glob.c_str(), dotted.c_str(), 0) == 0;
}

std::string suggestNearest(std::string_view name, std::span<const std::string> candidates) {
  const std::string *nearest = nullptr;
  size_t best = std::max<size_t>(2, name.size() / 2) + 1;
  for (const std::string &candidate : candidates) {
    size_t distance = editDistance(name, candidate);
    if (distance < best) {
      best = distance;
      nearest = &candidate;
    }
  }
  return nearest ? "; did you mean \"" + *nearest + "\"?" : "";
}

std::string listInWords(std::span<const std::string> items) {
  std::string text;
  for (size_t index = 0; index < items.size(); ++index)
    text += (index == 0 ? "" : index + 1 < items.size() ? ", " : " and ") + items[index];
  return text;
}

} // namespace neb
