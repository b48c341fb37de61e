#include "support/Patterns.h"

#include "support/Names.h"

#include <fmt/core.h>

#include <algorithm>
#include <vector>

namespace neb {
namespace {

/// Adds each run of `count` dot-separated parts of `name`.
void addRuns(const std::string &name, size_t count, std::vector<std::string> &runs) {
  std::vector<size_t> starts{0};
  for (size_t index = 0; index <= name.size(); ++index)
    if (index == name.size() || name[index] == '.')
      starts.push_back(index + 1);
  for (size_t first = 0; first + count < starts.size(); ++first)
    runs.push_back(name.substr(starts[first], starts[first + count] - starts[first] - 1));
}

} // namespace

std::string suggestPattern(std::string_view pattern, std::span<const std::string> names) {
  std::vector<std::string> runs;
  for (const std::string &name : names)
    addRuns(name, std::ranges::count(pattern, '.') + 1, runs);
  std::string hint = suggestNearest(pattern, runs);
  if (!hint.empty() || names.empty())
    return hint;
  return fmt::format(R"(; the names run from "{}" to "{}")", names.front(), names.back());
}

} // namespace neb
