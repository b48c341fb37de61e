#include "runtime/net/Listener.h"

#include "runtime/log/Log.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

namespace neb {
namespace {

/// On failure `errno` says why.
Descriptor listenAt(const std::string &host, uint16_t port, int flags) {
  addrinfo hints{.ai_flags = flags, .ai_socktype = SOCK_STREAM}, *found = nullptr;
  bool isKnown = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found) == 0;
  std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> list(found, freeaddrinfo);
  errno = EADDRNOTAVAIL;
  for (addrinfo *entry = isKnown ? found : nullptr; entry; entry = entry->ai_next) {
    Descriptor socket(::socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    int yes = 1, no = 0;
    // A restarted cloud must get its port back while old connections linger.
    setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    if (entry->ai_family == AF_INET6)
      setsockopt(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, &no, sizeof no);
    if (bind(socket.get(), entry->ai_addr, entry->ai_addrlen) == 0 &&
        listen(socket.get(), SOMAXCONN) == 0)
      return socket;
    if (errno == EADDRINUSE)
      break;
  }
  return Descriptor();
}

Result<Descriptor> adopt(int number) {
  int isListening = 0;
  socklen_t size = sizeof isListening;
  if (getsockopt(number, SOL_SOCKET, SO_ACCEPTCONN, &isListening, &size) != 0 || !isListening)
    return badInput("--listen-fd {}: is not a listening socket", number);
  return Descriptor(number);
}

} // namespace

Result<Descriptor> openListener(const NetworkOptions &options) {
  if (options.listenDescriptor)
    return adopt(*options.listenDescriptor);
  if (!options.listen)
    return Descriptor();

  std::vector<std::string> hosts = {options.listen->host};
  if (options.listenIsPublic)
    hosts.insert(hosts.end(), {"::", "0.0.0.0"});
  // A machine's own name often resolves to loopback there, which no other cloud could reach.
  int flags = options.listenIsPublic && hosts[0] != "localhost" ? AI_NUMERICHOST : 0;
  for (const std::string &host : hosts) {
    if (Descriptor socket = listenAt(host, options.listen->port, flags)) {
      logInfo("listening on {}", Address{host, options.listen->port}.text());
      return socket;
    }
    if (errno == EADDRINUSE || errno == EACCES)
      break;
  }
  return badInput("cannot listen on {}: {}; free the port, or choose another with --listen",
                  options.listen->text(), lastSystemError());
}

} // namespace neb
