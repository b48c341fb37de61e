// Messages behind their sizes, as they cross a link.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

namespace neb::fuzz {

/// The last message may be cut short.
inline std::vector<std::string> splitStream(std::string_view stream) {
  std::vector<std::string> messages;
  for (uint32_t size = 0; stream.size() >= sizeof size;) {
    std::memcpy(&size, stream.data(), sizeof size);
    messages.emplace_back(stream.substr(sizeof size, size));
    stream.remove_prefix(sizeof size + messages.back().size());
  }
  return messages;
}

inline std::string joinStream(const std::vector<std::string> &messages) {
  std::string stream;
  for (const std::string &message : messages) {
    auto size = uint32_t(message.size());
    stream.append(reinterpret_cast<const char *>(&size), sizeof size).append(message);
  }
  return stream;
}

} // namespace neb::fuzz
