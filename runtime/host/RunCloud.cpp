#include "runtime/host/RunCloud.h"

#include "runtime/checkpoint/CarryOver.h"
#include "runtime/engine/Engine.h"
#include "runtime/host/EventLoop.h"
#include "runtime/log/Log.h"

#include <cstdio>
#include <random>

namespace neb {
namespace {

constexpr Seconds kTick{0.1};
constexpr const char *kTraceFile = "trace.json";

Status openData(const RunOptions &options, LocalCloud &cloud) {
  if (!cloud.ownsData() && options.data)
    return badInput("--data: only cloud \"{}\" reads the data, and this is cloud \"{}\"",
                    cloud.nameOf(cloud.bundle.data().owner()), cloud.nameOf(cloud.id()));
  if (!cloud.ownsData())
    return {};
  std::error_code ignored;
  if (!options.data && !std::filesystem::exists(options.bundle / kBundleDataFolder, ignored))
    return badInput("{}: holds no data; name the folder that `nebula prepare` wrote with --data",
                    options.bundle.string());
  return cloud.openData(options.data.value_or(options.bundle / kBundleDataFolder));
}

DeviceOptions deviceOptions(const RunOptions &options, const proto::Bundle &bundle, Trace *trace) {
  DeviceOptions result{options.bundle / kBundleProgramFolder, int(bundle.threads())};
  result.warn = [](std::string_view text) { logWarning("{}", text); };
  if (trace)
    result.observeOp = [trace](std::string_view name, Trace::Time start, Trace::Time end) {
      trace->record({"compute", "op", name, start, end});
    };
  return result;
}

Status runEngine(LocalCloud &cloud, NetworkOptions network, const std::atomic<bool> &stop) {
  SteadyClock clock;
  EventLoop loop;
  Worker disk(loop);
  NEB_ASSIGN(std::unique_ptr<TcpTransport> transport,
             TcpTransport::create(cloud.bundle, cloud.settings, std::move(network)));
  Host host{clock, loop, disk, *transport};
  std::random_device entropy;
  Engine engine(cloud, host, std::uniform_int_distribution<uint64_t>()(entropy));

  // A run that has already finished ends here, without troubling its peers.
  engine.advance();
  if (!engine.outcome())
    transport->start([&](std::function<void(PeerEvents &)> event) {
      loop.post([&engine, event = std::move(event)] { event(engine); });
    });
  while (!engine.outcome()) {
    loop.turn(kTick);
    if (stop)
      engine.requestStop();
    engine.advance();
  }
  transport->close();
  return *engine.outcome();
}

void reportProfile(Trace &trace, const std::filesystem::path &path) {
  for (const char *category : {"stage", "op", "transfer"})
    std::fputs(trace.totals(category).c_str(), stderr);
  if (Status status = trace.finish(); !status)
    return logWarning("{}", status.error().message);
  logInfo("wrote {}, which ui.perfetto.dev opens", path.string());
}

} // namespace

Status runCloud(const RunOptions &options, const DeviceOpener &openDevice,
                const std::atomic<bool> &stop) {
  NEB_ASSIGN(proto::Bundle bundle, readBundle(options.bundle));
  NEB_ASSIGN(RunSettings settings, applyAssignments(options.assignments, bundle));
  NEB_ASSIGN(NetworkOptions network, chooseNetwork(options, bundle));
  NEB_ASSIGN(std::unique_ptr<RunFolder> run, RunFolder::open(options.out, bundle));
  const std::string &name = bundle.clouds(int(bundle.cloud())).name();
  setLogName(name);
  NEB_TRY(seedRun(options.bundle, bundle, *run));

  std::unique_ptr<Trace> trace;
  if (options.profile) {
    NEB_ASSIGN(trace, Trace::create(options.out / kTraceFile, name));
  }
  network.trace = trace.get();
  NEB_ASSIGN(std::unique_ptr<Device> device,
             openDevice(bundle.device(), deviceOptions(options, bundle, trace.get())));
  LocalCloud cloud(bundle, options.bundle, settings, *run, *device, trace.get());
  NEB_TRY(openData(options, cloud));

  Status status = runEngine(cloud, std::move(network), stop);
  if (trace)
    reportProfile(*trace, options.out / kTraceFile);
  return status;
}

} // namespace neb
