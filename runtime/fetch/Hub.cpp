// It reads the variables that Hugging Face's own client does, and libcurl reads those for proxies.
// The token goes only to the hub itself, since libcurl drops it when it is sent on to another host.
// A message never quotes libcurl's details or a URL's user, which may hold a password.
#include "runtime/fetch/Hub.h"

#include "runtime/log/Log.h"

#include <curl/curl.h>
#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <thread>

namespace neb {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

/// In a row, with not a byte gained.
constexpr int kMostTries = 5;
constexpr long kConnectSeconds = 20, kSilentSeconds = 300;

/// The value of the first of these variables that has one.
std::string environment(std::initializer_list<const char *> names, std::string fallback = "") {
  for (const char *name : names)
    if (const char *value = std::getenv(name); value && *value)
      return value;
  return fallback;
}

std::string findToken() {
  fs::path cache = environment({"XDG_CACHE_HOME"}, environment({"HOME"}) + "/.cache");
  fs::path home = environment({"HF_HOME"}, cache / "huggingface");
  std::string token = environment(
      {"HF_TOKEN"}, readFile(environment({"HF_TOKEN_PATH"}, home / "token")).value_or(""));
  std::erase_if(token, [](unsigned char letter) { return std::isspace(letter); });
  return token;
}

std::string escapePath(std::string_view path) {
  std::string escaped;
  for (unsigned char letter : path)
    escaped += std::isalnum(letter) || std::string_view("/-._").find(char(letter)) != path.npos
                   ? std::string(1, char(letter))
                   : fmt::format("%{:02X}", letter);
  return escaped;
}

/// One request, and what has come of it.
struct Transfer {
  CURL *curl;
  const Hub::Progress &progress;
  const fs::path &path;
  const Descriptor &file;
  bool isWholeFile;
  uint64_t bytes, held;
  bool hasBegun = false, lacksRanges = false;
  Status status;

  static size_t receive(char *data, size_t /*one*/, size_t count, void *self) {
    return static_cast<Transfer *>(self)->take(std::as_bytes(std::span(data, count))) ? count : 0;
  }

  static int tick(void *self, curl_off_t /*toGet*/, curl_off_t /*got*/, curl_off_t /*toSend*/,
                  curl_off_t /*sent*/) {
    auto &transfer = *static_cast<Transfer *>(self);
    transfer.status = transfer.status.and_then([&] { return transfer.progress(0); });
    return !transfer.status;
  }

  long answer() const {
    long code = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  bool take(std::span<const std::byte> piece) {
    if (!std::exchange(hasBegun, true) && answer() != 206) {
      lacksRanges = !isWholeFile;
      held = 0;
    }
    if (lacksRanges)
      return false;
    piece = piece.first(std::min<uint64_t>(piece.size(), bytes - held));
    if (!file.writeAt(held, piece)) {
      status = systemFailure("{}: cannot write the download: {}; make room, or name another folder "
                             "with --fetch-to",
                             path.string(), lastSystemError());
      return false;
    }
    held += piece.size();
    status = progress(piece.size());
    return status && !piece.empty();
  }
};

} // namespace

struct Hub::Client {
  Progress progress;
  std::string endpoint = environment({"HF_ENDPOINT"}, "https://huggingface.co");
  std::string token = findToken();
  std::unique_ptr<CURL, void (*)(CURL *)> curl{curl_easy_init(), curl_easy_cleanup};

  template <typename Value>
  void set(CURLoption option, Value value) {
    curl_easy_setopt(curl.get(), option, value);
  }

  std::string describeHub() const {
    bool hasProxy =
        !environment({"https_proxy", "HTTPS_PROXY", "http_proxy", "all_proxy", "ALL_PROXY"})
             .empty();
    return endpoint.substr(0, endpoint.find("://") + 3) +
           endpoint.substr(std::max(endpoint.find("://") + 3, endpoint.rfind('@') + 1)) +
           (hasProxy ? " (a proxy is set)" : "");
  }

  /// For an answer that another try would not change.
  Status checkRefusal(const Shard &shard, long answer) const {
    if (answer == 401 || answer == 403)
      return badInput("{} refused the weights of \"{}\" ({}); if the model is gated or private, "
                      "accept its terms on its hub page, and set HF_TOKEN here to a token that may "
                      "read it{}",
                      describeHub(), shard.repository, answer,
                      token.empty() ? "" : ", as the one that is set may not");
    if (answer == 404)
      return badInput("{} has no file {} in commit {} of \"{}\"; check HF_ENDPOINT, or copy the "
                      "model's files here and name their folder with --weights",
                      describeHub(), shard.name, shard.commit, shard.repository);
    return {};
  }

  Status pause(std::chrono::seconds time) const {
    for (auto waited = 0ms; waited < time; waited += 100ms) {
      NEB_TRY(progress(0));
      std::this_thread::sleep_for(100ms);
    }
    return {};
  }
};

Hub::Hub(Progress progress) : client(std::make_unique<Client>(std::move(progress))) {
  while (client->endpoint.ends_with('/'))
    client->endpoint.pop_back();
  client->set(CURLOPT_USERAGENT, "neb-run");
  client->set(CURLOPT_PROTOCOLS_STR, "http,https");
  client->set(CURLOPT_FOLLOWLOCATION, 1L);
  client->set(CURLOPT_MAXREDIRS, 10L);
  client->set(CURLOPT_FAILONERROR, 1L);
  client->set(CURLOPT_NOSIGNAL, 1L);
  client->set(CURLOPT_BUFFERSIZE, 1L << 19);
  client->set(CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  client->set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  client->set(CURLOPT_LOW_SPEED_TIME, kSilentSeconds);
  client->set(CURLOPT_WRITEFUNCTION, &Transfer::receive);
  client->set(CURLOPT_XFERINFOFUNCTION, &Transfer::tick);
  client->set(CURLOPT_NOPROGRESS, 0L);
  if (std::string file = environment({"SSL_CERT_FILE", "CURL_CA_BUNDLE"}); !file.empty())
    client->set(CURLOPT_CAINFO, file.c_str());
  if (!client->token.empty()) {
    client->set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    client->set(CURLOPT_XOAUTH2_BEARER, client->token.c_str());
  }
}

Hub::~Hub() = default;

Result<bool> Hub::download(const Shard &shard, uint64_t offset, uint64_t bytes,
                           const fs::path &path) {
  if (std::string offline = environment({"HF_HUB_OFFLINE"}, "0");
      offline != "0" && !offline.starts_with('f') && !offline.starts_with('F'))
    return badInput("HF_HUB_OFFLINE forbids downloading the weights of \"{}\"; unset it, or name a "
                    "folder that has {} with --weights",
                    shard.repository, shard.name);
  Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  off_t size = file ? lseek(file.get(), 0, SEEK_END) : -1;
  if (size < 0)
    return systemFailure("{}: cannot write the download: {}", path.string(), lastSystemError());
  std::string url = client->endpoint + escapePath(fmt::format("/{}/resolve/{}/{}", shard.repository,
                                                              shard.commit, shard.name));
  client->set(CURLOPT_URL, url.c_str());

  uint64_t held = size;
  for (int tries = 1; held < bytes; ++tries) {
    Transfer transfer{
        client->curl.get(), client->progress, path, file, bytes == shard.bytes, bytes, held};
    client->set(CURLOPT_RANGE, fmt::format("{}-{}", offset + held, offset + bytes - 1).c_str());
    client->set(CURLOPT_WRITEDATA, &transfer);
    client->set(CURLOPT_XFERINFODATA, &transfer);
    CURLcode result = curl_easy_perform(client->curl.get());
    NEB_TRY(transfer.status);
    if (transfer.lacksRanges)
      return false;
    if (transfer.held > held)
      tries = 0;
    held = std::max(held, transfer.held);
    if (held == bytes)
      break;
    NEB_TRY(client->checkRefusal(shard, transfer.answer()));
    std::string cause = result == CURLE_HTTP_RETURNED_ERROR
                            ? fmt::format("it answered {}", transfer.answer())
                        : result == CURLE_OK ? "its answer was too short"
                                             : curl_easy_strerror(result);
    if (tries == kMostTries)
      return systemFailure("cannot download {} of \"{}\" from {}: {}; check the network and start "
                           "again, or copy the model's files here and name their folder with "
                           "--weights",
                           shard.name, shard.repository, client->describeHub(), cause);
    logWarning("the download of {} broke off ({}); trying again", shard.name, cause);
    NEB_TRY(client->pause(std::chrono::seconds((1 << tries) / 2)));
  }
  return true;
}

} // namespace neb
