// SHA-256 digests, as 64 lower-case hexadecimal digits.
#pragma once

#include "support/Error.h"

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace neb {

class Sha256 {
public:
  Sha256();

  void update(std::span<const std::byte> bytes);
  void update(std::string_view text);
  /// Ends the digest; call it once.
  std::string finish();

private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st *)> context;
};

std::string sha256(std::string_view text);

/// Takes little memory, whatever the file's size.
Result<std::string> sha256OfFile(const std::filesystem::path &path);

} // namespace neb
