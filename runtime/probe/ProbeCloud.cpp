#include "runtime/probe/ProbeCloud.h"

#include "runtime/format/Layout.h"
#include "runtime/host/EventLoop.h"
#include "runtime/log/Log.h"
#include "runtime/probe/DeviceGauge.h"
#include "runtime/probe/Survey.h"
#include "support/Files.h"

namespace neb {
namespace {

constexpr Seconds kTick{0.1};
/// Somebody is waiting for a probe, so it does not wait a day for a peer as a run does.
constexpr Seconds kMostPatience{600};

Result<proto::Probe::CloudFinding> measureDevice(const proto::Bundle &bundle,
                                                 const std::filesystem::path &folder,
                                                 const DeviceOpener &openDevice, Seconds duration) {
  proto::Probe::CloudFinding finding;
  finding.set_cloud(bundle.cloud());
  uint64_t hostMemory = availableHostMemory();
  NEB_ASSIGN(std::unique_ptr<Device> device,
             openDevice(bundle.device(),
                        {folder / Layout(bundle).programFolder(0), int(bundle.threads())}));
  finding.set_memory_bytes(device->memoryBytes().value_or(hostMemory));
  NEB_ASSIGN(double speed, measureSpeed(bundle, folder, *device, duration));
  finding.set_speed(speed);
  return finding;
}

Status checkLoad(const ProbeOptions &probe) {
  if (!(probe.seconds >= 0.01 && probe.seconds <= 60))
    return badInput("--probe-seconds must be from 0.01 to 60, not {}", probe.seconds);
  if (!(probe.mostBytes >= 1))
    return badInput("--probe-bytes must be at least 1, not {}", probe.mostBytes);
  return {};
}

/// Returns the text that all clouds agree on.
Result<std::string> runSurvey(const proto::Bundle &bundle, std::unique_ptr<TcpTransport> made,
                              const Survey::Limits &limits,
                              const std::optional<proto::Probe::CloudFinding> &own,
                              const std::atomic<bool> &stop) {
  SteadyClock clock;
  EventLoop loop;
  // Its thread posts to the loop, so it must go first.
  std::unique_ptr<TcpTransport> transport = std::move(made);
  Survey survey(bundle, clock, *transport, limits, own);
  transport->start([&](std::function<void(PeerEvents &)> event) {
    loop.post([&survey, event = std::move(event)] { event(survey); });
  });
  for (survey.advance(); !survey.outcome(); survey.advance()) {
    loop.turn(kTick);
    if (stop)
      survey.fail("it was told to stop");
  }
  transport->close();
  return *survey.outcome();
}

/// As much of a bundle as the network needs.
Result<proto::Bundle> describeLink(const RunOptions &options, const ProbeOptions &probe) {
  NEB_ASSIGN(PrivateKey key, readPrivateKey(options.key.value_or(kBundleKeyFile)));
  proto::Bundle bundle;
  for (const std::string &end : probe.linkEnds) {
    size_t equals = end.find('=');
    if (equals == std::string::npos || !isPublicKeyText(end.substr(equals + 1)))
      return badInput("--probe-link {}: write NAME=PUBLIC_KEY, with what --keygen printed", end);
    proto::Cloud &cloud = *bundle.add_clouds();
    cloud.set_name(end.substr(0, equals));
    cloud.set_public_key(end.substr(equals + 1));
    if (cloud.public_key() == publicKeyText(*key))
      bundle.set_cloud(bundle.clouds_size() - 1);
  }
  bundle.add_links()->set_second(1);
  return bundle;
}

} // namespace

Status probeCloud(const RunOptions &options, const ProbeOptions &probe,
                  const DeviceOpener &openDevice, const std::atomic<bool> &stop) {
  NEB_TRY(checkLoad(probe));
  NEB_ASSIGN(proto::Bundle bundle, readBundle(options.bundle));
  NEB_ASSIGN(RunSettings settings, applyAssignments(options.assignments, bundle));
  NEB_ASSIGN(NetworkOptions network, chooseNetwork(options, bundle));
  network.probing = true;
  setLogName(bundle.clouds(int(bundle.cloud())).name());

  // The file and the port come first, so that a mistake in either shows at once.
  Result<AtomicFile> file = AtomicFile::create(probe.file);
  if (!file)
    return badInput("--probe {}", file.error().message);
  NEB_ASSIGN(std::unique_ptr<TcpTransport> transport,
             TcpTransport::create(bundle, settings, std::move(network)));
  Survey::Limits limits{.duration = Seconds(probe.seconds),
                        .patience = std::min(settings.peerTimeout, kMostPatience),
                        .mostBytes = probe.mostBytes};
  NEB_ASSIGN(auto own, measureDevice(bundle, options.bundle, openDevice, limits.duration));
  NEB_ASSIGN(std::string report, runSurvey(bundle, std::move(transport), limits, own, stop));
  NEB_TRY(file->append(asBytes(report)));
  NEB_TRY(file->commit());
  logInfo("wrote {}", probe.file.string());
  return {};
}

Status probeLink(const RunOptions &options, const ProbeOptions &probe,
                 const std::atomic<bool> &stop) {
  NEB_TRY(checkLoad(probe));
  NEB_ASSIGN(proto::Bundle bundle, describeLink(options, probe));
  NEB_ASSIGN(RunSettings settings, applyAssignments(options.assignments, bundle));
  NEB_ASSIGN(NetworkOptions network, chooseNetwork(options, bundle));
  network.probing = true;
  setLogName(bundle.clouds(int(bundle.cloud())).name());
  NEB_ASSIGN(std::unique_ptr<TcpTransport> transport,
             TcpTransport::create(bundle, settings, std::move(network)));
  Survey::Limits limits{.duration = Seconds(probe.seconds),
                        .patience = kMostPatience,
                        .meeting = std::min(settings.peerTimeout, kMostPatience),
                        .mostBytes = probe.mostBytes};
  NEB_ASSIGN(std::string report,
             runSurvey(bundle, std::move(transport), limits, std::nullopt, stop));
  fmt::print("{}", report);
  return {};
}

} // namespace neb
