// A cloud's links: a TLS connection to each peer, dialled from either end and mended when it
// breaks. A thread of its own keeps them moving while stages run.
#pragma once

#include "runtime/engine/Host.h"
#include "runtime/format/Keys.h"
#include "runtime/format/Settings.h"
#include "runtime/log/Trace.h"

#include <map>
#include <memory>
#include <optional>

namespace neb {

struct NetworkOptions {
  std::optional<Address> listen;
  /// The job's address is the one that others dial. Behind NAT it is none of this machine's, and
  /// then the cloud listens on all of those.
  bool listenIsPublic = false;
  std::optional<int> listenDescriptor; ///< A socket that is listening already.
  std::map<CloudId, Address> dial;
  PrivateKey key;
  bool slowLinks = false; ///< To the bandwidth and round trip in the bundle.
  Trace *trace = nullptr;
  /// Gives `proto::Hello::run`, on the network's thread.
  std::function<uint64_t()> runId = [] { return 0; };
  bool probing = false;

  /// A connection that is silent for this long is dropped. Ten heartbeats fit in it.
  Seconds silenceLimit{10};
};

class TcpTransport : public Transport {
public:
  /// Hands an event to the engine's thread.
  using Post = std::function<void(std::function<void(PeerEvents &)>)>;

  /// Binds the port, and takes no connection until `start`. The bundle must outlive the transport.
  static Result<std::unique_ptr<TcpTransport>>
  create(const proto::Bundle &bundle, const RunSettings &settings, NetworkOptions options);

  virtual void start(Post post) = 0;

  /// Delivers what was sent to the peers that are connected, says goodbye and stops the thread.
  /// Destroying the transport without this is as abrupt as a crash.
  virtual void close() = 0;
};

} // namespace neb
