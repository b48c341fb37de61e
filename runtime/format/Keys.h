// A cloud's identity is an Ed25519 key. Every bundle of a job lists all the public halves, so
// there is no certificate authority to guard and nothing that expires.
#pragma once

#include "support/Error.h"

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

struct evp_pkey_st;

namespace neb {

/// The private key's file in a bundle's folder.
constexpr const char *kBundleKeyFile = "key.pem";

using PrivateKey = std::shared_ptr<evp_pkey_st>;

Result<PrivateKey> readPrivateKey(const std::filesystem::path &path);

/// `ed25519:` and 64 hexadecimal digits, or nothing for a key of another kind.
std::string publicKeyText(const evp_pkey_st &key);

/// Whether `text` has the form that `publicKeyText` gives.
bool isPublicKeyText(std::string_view text);

/// The public half of the key at `path`. If there is none, makes one that only its user can read.
Result<std::string> ensureKey(const std::filesystem::path &path);

} // namespace neb
