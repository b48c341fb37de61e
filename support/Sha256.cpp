#include "support/Sha256.h"

#include "support/MappedFile.h"

#include <openssl/evp.h>

#include <algorithm>
#include <array>

namespace neb {

Sha256::Sha256() : context(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  EVP_DigestInit_ex(context.get(), EVP_sha256(), nullptr);
}

void Sha256::update(std::span<const std::byte> bytes) {
  EVP_DigestUpdate(context.get(), bytes.data(), bytes.size());
}

void Sha256::update(std::string_view text) { update(std::as_bytes(std::span(text))); }

std::string Sha256::finish() {
  std::array<unsigned char, 32> digest{};
  EVP_DigestFinal_ex(context.get(), digest.data(), nullptr);
  std::string text;
  for (unsigned char byte : digest)
    text += fmt::format("{:02x}", byte);
  return text;
}

std::string sha256(std::string_view text) {
  Sha256 digest;
  digest.update(text);
  return digest.finish();
}

Result<std::string> sha256OfFile(const std::filesystem::path &path) {
  constexpr size_t kChunkBytes = size_t{4} << 20;
  NEB_ASSIGN(MappedFile file, MappedFile::open(path));
  Sha256 digest;
  for (std::span rest = file.bytes(); !rest.empty();) {
    size_t count = std::min(rest.size(), kChunkBytes);
    digest.update(rest.first(count));
    rest = rest.subspan(count);
    file.evict();
  }
  return digest.finish();
}

} // namespace neb
