#include "runtime/probe/Survey.h"

#include "runtime/log/Log.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <span>

namespace neb {
namespace {

constexpr int kReportVersion = 1;
/// How long a cloud that has all findings waits for word that its peers have.
constexpr Seconds kFarewell{15};
constexpr Seconds kQuietWait{3};

bool isFigure(double value) { return std::isfinite(value) && value > 0; }

} // namespace

Survey::Survey(const proto::Bundle &bundle, Clock &clock, Transport &transport, Limits limits,
               const std::optional<proto::Probe::CloudFinding> &own)
    : bundle(bundle), clock(clock), transport(transport), limits(limits),
      findings(bundle.clouds_size() + bundle.links_size()),
      firstWanted(own ? 0 : bundle.clouds_size()), lastFinding(clock.now()) {
  for (CloudId peer : peersOf(bundle))
    peers.emplace(peer, Peer());
  if (!own)
    return;
  proto::Probe finding;
  *finding.mutable_cloud() = *own;
  learn(bundle.cloud(), finding);
}

void Survey::tell(CloudId peer, proto::Probe probe) {
  proto::Envelope envelope;
  *envelope.mutable_probe() = std::move(probe);
  if (peers.at(peer).hasSession)
    transport.send(peer, std::move(envelope));
}

void Survey::onConnected(CloudId peer, bool isNewSession) {
  peers.at(peer).trouble.clear();
  if (!isNewSession)
    return;
  peers.at(peer) = {.hasSession = true, .trouble = ""};
  if (gaugedPeer == peer)
    gauge.reset();
  for (const std::optional<proto::Probe> &finding : findings)
    if (finding)
      tell(peer, *finding);
}

void Survey::onDisconnected(CloudId peer, std::string reason) {
  peers.at(peer).trouble = std::move(reason);
}

void Survey::onMismatch(CloudId peer, std::string reason) {
  fail(fmt::format("cloud \"{}\" cannot work with it: {}", nameOf(peer), reason));
  if (!*verdict)
    verdict = badInput("cloud \"{}\" cannot work with this one: {}", nameOf(peer), reason);
}

void Survey::fail(const std::string &reason) {
  abort(fmt::format("the probe ended in cloud \"{}\": {}", nameOf(bundle.cloud()), reason));
}

void Survey::abort(const std::string &message) {
  if (verdict)
    return;
  verdict = systemFailure("{}", message);
  proto::Probe probe;
  probe.set_failure(message);
  for (const auto &[id, peer] : peers)
    tell(id, probe);
}

std::optional<size_t> Survey::placeOf(const proto::Probe &finding) const {
  const proto::Probe::LinkFinding &link = finding.link();
  size_t clouds = bundle.clouds_size();
  if (finding.cloud().cloud() < clouds && isFigure(finding.cloud().speed()))
    return finding.cloud().cloud();
  if (clouds + link.link() < findings.size() && isFigure(link.bits_per_second_there()) &&
      isFigure(link.bits_per_second_back()) && isFigure(link.rtt_seconds()))
    return clouds + link.link();
  return std::nullopt;
}

void Survey::onEnvelope(CloudId peer, proto::Envelope envelope) {
  const proto::Probe &probe = envelope.probe();
  if (probe.has_failure()) {
    abort(probe.failure());
  } else if (probe.has_reply()) {
    if (gauge && peer == gaugedPeer)
      gauge->onReply(clock.now());
  } else if (probe.has_request() &&
             probe.request().reply_bytes() <= LinkGauge::kMostBytesInRequest) {
    proto::Probe reply;
    reply.mutable_reply()->resize(probe.request().reply_bytes());
    tell(peer, std::move(reply));
  } else if (std::optional<size_t> place = placeOf(probe)) {
    peers.at(peer).knows.insert(*place);
    learn(*place, probe);
  } else {
    fail(fmt::format("cloud \"{}\" broke the protocol", nameOf(peer)));
  }
}

void Survey::learn(size_t place, const proto::Probe &finding) {
  if (findings[place]) {
    if (findings[place]->SerializeAsString() != finding.SerializeAsString())
      fail("some cloud has restarted; start the probe again in all of them");
    return;
  }
  findings[place] = finding;
  lastFinding = clock.now();
  for (const auto &[id, peer] : peers)
    tell(id, finding);
  if (finding.has_cloud())
    return logInfo("cloud \"{}\": speed {:.3g}, {} of memory", nameOf(place),
                   finding.cloud().speed(), formatBytes(double(finding.cloud().memory_bytes())));
  const proto::Link &link = bundle.links(int(finding.link().link()));
  logInfo(R"(from "{}" to "{}": {}, {} back, and a round trip of {})", nameOf(link.first()),
          nameOf(link.second()), formatBandwidth({finding.link().bits_per_second_there()}),
          formatBandwidth({finding.link().bits_per_second_back()}),
          formatSeconds(Seconds(finding.link().rtt_seconds())));
}

void Survey::measure(size_t link) {
  gaugedPeer = bundle.links(int(link)).second();
  if (!gauge)
    gauge.emplace(limits.duration, limits.mostBytes);
  while (std::optional<proto::Probe::Request> request = gauge->nextRequest(clock.now())) {
    proto::Probe probe;
    *probe.mutable_request() = std::move(*request);
    tell(gaugedPeer, std::move(probe));
  }
  if (!gauge->isDone())
    return;
  proto::Probe finding;
  *finding.mutable_link() = std::exchange(gauge, std::nullopt)->finding();
  finding.mutable_link()->set_link(link);
  learn(bundle.clouds_size() + link, finding);
}

void Survey::advance() {
  if (verdict)
    return;
  Seconds idle = clock.now() - lastFinding;
  size_t missing = firstWanted;
  while (missing < findings.size() && findings[missing])
    ++missing;
  if (missing == findings.size()) {
    auto knowsAll = [&](const auto &peer) {
      return firstWanted + peer.second.knows.size() >= findings.size();
    };
    if (idle >= kFarewell || std::ranges::all_of(peers, knowsAll))
      verdict = report();
    return;
  }
  int link = int(missing) - bundle.clouds_size();
  bool hasMetAll = std::ranges::all_of(peers, [](auto &peer) { return peer.second.hasSession; });
  if (idle >= (hasMetAll ? limits.patience : limits.meeting))
    return fail(fmt::format("it gave up after {} of waiting for {}", formatSeconds(idle),
                            describeWait(missing)));
  if (link < 0 && idle >= kQuietWait && !std::exchange(hasSaidWaiting, true))
    logInfo("waiting for {}", describeWait(missing));
  if (link >= 0 && bundle.links(link).first() == bundle.cloud() &&
      peers.at(bundle.links(link).second()).hasSession)
    measure(link);
}

std::string Survey::describeWait(size_t missing) const {
  for (const auto &[id, peer] : peers)
    if (!peer.trouble.empty())
      return fmt::format("cloud \"{}\" ({})", nameOf(id), peer.trouble);
  if (missing < size_t(bundle.clouds_size()))
    return fmt::format("cloud \"{}\"", nameOf(missing));
  const proto::Link &link = bundle.links(int(missing) - bundle.clouds_size());
  return fmt::format(R"(the link between "{}" and "{}")", nameOf(link.first()),
                     nameOf(link.second()));
}

/// Four digits are more than a measurement has, and a cloud's name needs no escaping.
std::string Survey::report() const {
  std::vector<std::string> clouds, links;
  for (const std::optional<proto::Probe> &finding : std::span(findings).subspan(firstWanted)) {
    if (finding->has_cloud()) {
      const proto::Probe::CloudFinding &found = finding->cloud();
      clouds.push_back(fmt::format("\n    \"{}\": {{\"speed\": {:.4g}, \"memory_bytes\": {}}}",
                                   nameOf(found.cloud()), found.speed(), found.memory_bytes()));
      continue;
    }
    const proto::Probe::LinkFinding &found = finding->link();
    const proto::Link &link = bundle.links(int(found.link()));
    // A step sends about as much each way, so the slower direction sets its pace.
    links.push_back(fmt::format(
        "\n    {{\"between\": [\"{}\", \"{}\"], \"bandwidth\": {:.0f}, \"rtt\": {:.4g}}}",
        nameOf(link.first()), nameOf(link.second()),
        std::min(found.bits_per_second_there(), found.bits_per_second_back()),
        found.rtt_seconds()));
  }
  return fmt::format(
      "{{\n  \"version\": {},\n  \"clouds\": {{{}\n  }},\n  \"links\": [{}\n  ]\n}}\n",
      kReportVersion, fmt::join(clouds, ","), fmt::join(links, ","));
}

} // namespace neb
