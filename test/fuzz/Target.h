// What each fuzz target defines.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace neb::fuzz {

/// Gives `input` to the reader, and returns whether that took it. A crash, a hang, an exception or
/// a sanitizer's report is a finding.
bool run(std::string_view input);

/// Inputs that the reader takes.
std::vector<std::string> seeds();

/// How the mutator can change an input and keep its form, which random bytes seldom would.
struct Form {
  /// The full name of a Protobuf message, or nothing for text.
  std::string message;
  /// If set, the input is one such message, and then a series of `message`s, each behind its size.
  std::string firstMessage;
};
Form form();

} // namespace neb::fuzz
