// Sockets on 127.0.0.1, for tests of the real transport.
#pragma once

#include "runtime/format/Settings.h"
#include "support/Files.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

namespace neb {

/// A listening socket on a free port.
class Port {
public:
  Port() {
    socklen_t size = sizeof place;
    if (bind(listener.get(), generic(), size) != 0 || listen(listener.get(), SOMAXCONN) != 0 ||
        getsockname(listener.get(), generic(), &size) != 0)
      throw std::runtime_error(lastSystemError());
  }

  Address address() const { return {"127.0.0.1", ntohs(place.sin_port)}; }
  /// A copy of the socket, which its taker closes.
  int lend() const { return dup(listener.get()); }
  Descriptor accept() const { return Descriptor(::accept(listener.get(), nullptr, nullptr)); }

  Descriptor connect() {
    Descriptor client(socket(AF_INET, SOCK_STREAM, 0));
    if (::connect(client.get(), generic(), sizeof place) != 0)
      throw std::runtime_error(lastSystemError());
    return client;
  }

private:
  sockaddr *generic() { return reinterpret_cast<sockaddr *>(&place); }

  Descriptor listener{socket(AF_INET, SOCK_STREAM, 0)};
  sockaddr_in place{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
};

} // namespace neb
