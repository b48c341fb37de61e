// Matching and suggesting the names that users write.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace neb {

/// Whether `pattern` selects the weight `name`. A pattern is a shell glob that matches a run of
/// whole dot-separated parts: `layer.1` selects `bert.layer.1.bias` but not `bert.layer.10.bias`.
bool matchesPattern(std::string_view pattern, std::string_view name);

/// `; did you mean "x"?` for the candidate nearest to `name`, or nothing if none is near.
std::string suggestNearest(std::string_view name, std::span<const std::string> candidates);

/// `a`, `a and b`, or `a, b and c`.
std::string listInWords(std::span<const std::string> items);

} // namespace neb
