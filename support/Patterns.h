// Help with a weight pattern that selects nothing.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace neb {

/// `; did you mean "x"?` with a pattern near to `pattern` that selects one of `names`, or else
/// some of the names, to show what they look like.
std::string suggestPattern(std::string_view pattern, std::span<const std::string> names);

} // namespace neb
