// Mutual TLS 1.3 with pinned keys. A certificate only carries its key: its names, dates and
// signature mean nothing here, and the handshake proves that the other end has the private half.
#pragma once

#include "runtime/format/Keys.h"

#include <vector>

struct ssl_ctx_st;
struct ssl_st;

namespace neb {

/// Makes `context` present `key`, and accept only the `trusted` public keys, which must outlive it.
Status configureTls(ssl_ctx_st &context, const PrivateKey &key,
                    const std::vector<std::string> &trusted);

/// The public key that the other end showed, as `publicKeyText` gives it.
std::string peerKeyOf(const ssl_st &connection);

/// Whether the handshake failed because that key is not trusted.
bool hasUntrustedKey(const ssl_st &connection);

} // namespace neb
