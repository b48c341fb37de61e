#include "runtime/format/Keys.h"

#include "support/Files.h"

#include <fmt/format.h>
#include <openssl/evp.h>
#include <openssl/pem.h>

#include <array>

namespace neb {
namespace {

constexpr std::string_view kPrefix = "ed25519:";
constexpr size_t kPublicKeyBytes = 32;
constexpr size_t kMaxKeyFileBytes = 4096;

using Bio = std::unique_ptr<BIO, decltype(&BIO_free)>;

Status writeNewKey(const std::filesystem::path &path) {
  PrivateKey key(EVP_PKEY_Q_keygen(nullptr, nullptr, "ED25519"), EVP_PKEY_free);
  Bio pem(BIO_new(BIO_s_mem()), BIO_free);
  if (!key ||
      !PEM_write_bio_PrivateKey(pem.get(), key.get(), nullptr, nullptr, 0, nullptr, nullptr))
    return systemFailure("{}: OpenSSL could not make a key", path.string());
  char *text = nullptr;
  size_t size = BIO_get_mem_data(pem.get(), &text);
  if (path.has_parent_path())
    NEB_TRY(createFolder(path.parent_path()));
  return writeFile(path, {text, size}, FileAccess::OwnerOnly);
}

} // namespace

Result<PrivateKey> readPrivateKey(const std::filesystem::path &path) {
  NEB_ASSIGN(std::string text, readFile(path, kMaxKeyFileBytes));
  Bio pem(BIO_new_mem_buf(text.data(), int(text.size())), BIO_free);
  // Without this OpenSSL would ask the terminal for an encrypted key's password.
  auto noPassword = [](char *, int, int, void *) { return -1; };
  PrivateKey key(PEM_read_bio_PrivateKey(pem.get(), nullptr, noPassword, nullptr), EVP_PKEY_free);
  if (!key || publicKeyText(*key).empty())
    return badInput("{}: is not an unencrypted Ed25519 private key in PEM form", path.string());
  return key;
}

std::string publicKeyText(const EVP_PKEY &key) {
  std::array<unsigned char, kPublicKeyBytes> bytes{};
  size_t size = bytes.size();
  if (!EVP_PKEY_is_a(&key, "ED25519") || !EVP_PKEY_get_raw_public_key(&key, bytes.data(), &size))
    return "";
  return fmt::format("{}{:02x}", kPrefix, fmt::join(bytes, ""));
}

bool isPublicKeyText(std::string_view text) {
  return text.starts_with(kPrefix) && text.size() == kPrefix.size() + 2 * kPublicKeyBytes &&
         text.find_first_not_of("0123456789abcdef", kPrefix.size()) == std::string_view::npos;
}

Result<std::string> ensureKey(const std::filesystem::path &path) {
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored))
    NEB_TRY(writeNewKey(path));
  NEB_ASSIGN(PrivateKey key, readPrivateKey(path));
  return publicKeyText(*key);
}

} // namespace neb
