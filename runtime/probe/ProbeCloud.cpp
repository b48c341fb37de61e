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

} // namespace

Status probeCloud(const RunOptions &options, const ProbeOptions &probe,
                  const DeviceOpener &openDevice, const std::atomic<bool> &stop) {
  if (!(probe.seconds >= 0.01 && probe.seconds <= 60))
    return badInput("--probe-seconds must be from 0.01 to 60, not {}", probe.seconds);
  NEB_ASSIGN(proto::Bundle bundle, readBundle(options.bundle));
  NEB_ASSIGN(RunSettings settings, applyAssignments(options.assignments, bundle));
  NEB_ASSIGN(NetworkOptions network, chooseNetwork(options, bundle));
  network.probing = true;
  setLogName(bundle.clouds(int(bundle.cloud())).name());

  // The file and the port come first, so that a mistake in either shows at once.
  Result<AtomicFile> file = AtomicFile::create(probe.file);
  if (!file)
    return badInput("--probe {}", file.error().message);
  SteadyClock clock;
  EventLoop loop;
  NEB_ASSIGN(std::unique_ptr<TcpTransport> transport,
             TcpTransport::create(bundle, settings, std::move(network)));
  Seconds duration(probe.seconds);
  NEB_ASSIGN(auto own, measureDevice(bundle, options.bundle, openDevice, duration));

  Survey survey(bundle, clock, *transport,
                {duration, std::min(settings.peerTimeout, kMostPatience)}, own);
  transport->start([&](std::function<void(PeerEvents &)> event) {
    loop.post([&survey, event = std::move(event)] { event(survey); });
  });
  for (survey.advance(); !survey.outcome(); survey.advance()) {
    loop.turn(kTick);
    if (stop)
      survey.fail("it was told to stop");
  }
  transport->close();
  NEB_ASSIGN(std::string report, *survey.outcome());
  NEB_TRY(file->append(asBytes(report)));
  NEB_TRY(file->commit());
  logInfo("wrote {}", probe.file.string());
  return {};
}

} // namespace neb
