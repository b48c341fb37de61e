// One cloud's part in measuring a job's links, and in spreading what was found to all clouds.
//
// Links may share a bottleneck, so they are measured one at a time, in the job's order, each by its
// first cloud. Every cloud tells each finding to all its peers, even the one that it came from, and
// so knows when it may leave.
#pragma once

#include "runtime/engine/Host.h"
#include "runtime/probe/LinkGauge.h"

#include <limits>
#include <map>
#include <set>

namespace neb {

/// As with `Engine`, the host calls `advance` after events, and a few times a second.
class Survey : public PeerEvents {
public:
  struct Limits {
    Seconds duration;           ///< See `LinkGauge`.
    Seconds patience;           ///< How long to wait for the next finding,
    Seconds meeting = patience; ///< and for a peer that has never connected.
    double mostBytes = std::numeric_limits<double>::infinity(); ///< See `LinkGauge`.
  };

  /// If no cloud has a finding of its `own`, only the links are measured.
  Survey(const proto::Bundle &bundle, Clock &clock, Transport &transport, Limits limits,
         const std::optional<proto::Probe::CloudFinding> &own);

  void onConnected(CloudId peer, bool isNewSession) override;
  void onDisconnected(CloudId peer, std::string reason) override;
  void onMismatch(CloudId peer, std::string reason) override;
  void onEnvelope(CloudId peer, proto::Envelope envelope) override;

  void advance();
  /// Ends the survey in all clouds.
  void fail(const std::string &reason);

  /// Set at the end. The JSON text is the same in every cloud.
  const std::optional<Result<std::string>> &outcome() const { return verdict; }

private:
  struct Peer {
    bool hasSession = false;
    std::string trouble = "it has not connected"; ///< Empty while it is connected.
    std::set<size_t> knows;                       ///< Positions in `findings`.
  };

  std::optional<size_t> placeOf(const proto::Probe &finding) const;
  void learn(size_t place, const proto::Probe &finding);
  void tell(CloudId peer, proto::Probe probe);
  void measure(size_t link);
  void abort(const std::string &message);
  const std::string &nameOf(CloudId cloud) const { return bundle.clouds(int(cloud)).name(); }
  std::string describeWait(size_t missing) const;
  std::string report() const;

  const proto::Bundle &bundle;
  Clock &clock;
  Transport &transport;
  Limits limits;
  std::map<CloudId, Peer> peers;
  /// Those of the clouds, and then those of the links.
  std::vector<std::optional<proto::Probe>> findings;
  size_t firstWanted; ///< Of those.
  std::optional<LinkGauge> gauge;
  CloudId gaugedPeer = 0;
  Seconds lastFinding;
  bool hasSaidWaiting = false;
  std::optional<Result<std::string>> verdict;
};

} // namespace neb
