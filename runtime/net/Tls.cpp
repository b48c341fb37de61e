#include "runtime/net/Tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <algorithm>

namespace neb {
namespace {

using Certificate = std::unique_ptr<X509, decltype(&X509_free)>;

/// Enough for one small certificate.
constexpr long kMaxCertificateBytes = 4096;

std::string keyOf(const X509 *certificate) {
  const EVP_PKEY *key = certificate ? X509_get0_pubkey(certificate) : nullptr;
  return key ? publicKeyText(*key) : "";
}

Certificate selfSigned(EVP_PKEY &key) {
  Certificate certificate(X509_new(), X509_free);
  X509 *raw = certificate.get();
  X509_NAME *name = X509_get_subject_name(raw);
  const auto *text = reinterpret_cast<const unsigned char *>("nebula");
  bool made = X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, text, -1, -1, 0) &&
              X509_set_issuer_name(raw, name) && ASN1_INTEGER_set(X509_get_serialNumber(raw), 1) &&
              ASN1_TIME_set_string(X509_getm_notBefore(raw), "000101000000Z") &&
              ASN1_TIME_set_string(X509_getm_notAfter(raw), "99991231235959Z") &&
              X509_set_pubkey(raw, &key) && X509_sign(raw, &key, nullptr);
  if (!made)
    certificate.reset();
  return certificate;
}

int checkPinned(X509_STORE_CTX *store, void *argument) {
  const auto &trusted = *static_cast<const std::vector<std::string> *>(argument);
  std::string key = keyOf(X509_STORE_CTX_get0_cert(store));
  bool isTrusted = !key.empty() && std::ranges::count(trusted, key) > 0;
  X509_STORE_CTX_set_error(store, isTrusted ? X509_V_OK : X509_V_ERR_CERT_REJECTED);
  return isTrusted;
}

} // namespace

Status configureTls(SSL_CTX &context, const PrivateKey &key,
                    const std::vector<std::string> &trusted) {
  Certificate certificate = selfSigned(*key);
  if (!certificate || !SSL_CTX_set_min_proto_version(&context, TLS1_3_VERSION) ||
      !SSL_CTX_use_certificate(&context, certificate.get()) ||
      !SSL_CTX_use_PrivateKey(&context, key.get()))
    return systemFailure("OpenSSL refused this cloud's key (error {:#x})", ERR_get_error());
  SSL_CTX_set_verify(&context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  SSL_CTX_set_cert_verify_callback(&context, checkPinned,
                                   const_cast<std::vector<std::string> *>(&trusted));
  SSL_CTX_set_max_cert_list(&context, kMaxCertificateBytes);
  // No connection resumes another, so each proves its key afresh.
  SSL_CTX_set_session_cache_mode(&context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_num_tickets(&context, 0);
  return {};
}

std::string peerKeyOf(const SSL &connection) {
  return keyOf(SSL_get0_peer_certificate(&connection));
}

bool hasUntrustedKey(const SSL &connection) {
  return SSL_get_verify_result(&connection) == X509_V_ERR_CERT_REJECTED;
}

} // namespace neb
