#include "runtime/host/RunCloud.h"

#include "runtime/checkpoint/CarryOver.h"
#include "runtime/checkpoint/RunLock.h"
#include "runtime/cluster/MpiCluster.h"
#include "runtime/cluster/Watchdog.h"
#include "runtime/engine/Engine.h"
#include "runtime/fetch/FetchWeights.h"
#include "runtime/host/KeptRows.h"
#include "runtime/log/Log.h"
#include "support/Cores.h"

#include <cstdio>
#include <random>

namespace neb {
namespace {

constexpr Seconds kTick{0.1};
constexpr Seconds kHandOver{20};

/// What the process that runs the engine has at hand.
struct Process {
  Device &device;
  Cluster *cluster; ///< Null if there are no other ranks. It reports to `loop`.
  EventLoop &loop;
  std::unique_ptr<Trace> &trace; ///< Made once the run's folder is there.
  const std::atomic<bool> &stop;
};

const std::string &nameOf(const proto::Bundle &bundle) {
  return bundle.clouds(int(bundle.cloud())).name();
}

FetchOptions fetchOptionsOf(const RunOptions &options) {
  return {options.fetchTo.empty() ? options.bundle / kFetchedFolder : options.fetchTo,
          options.weights};
}

Status openData(const RunOptions &options, LocalCloud &cloud) {
  bool ownsData = !dataSetsOwnedBy(cloud.bundle, cloud.id()).empty();
  if (!ownsData && options.data)
    return badInput("--data: only cloud \"{}\" reads the data, and this is cloud \"{}\"",
                    cloud.nameOf(cloud.bundle.data().owner()), cloud.nameOf(cloud.id()));
  if (!ownsData)
    return {};
  std::error_code ignored;
  if (!options.data && !std::filesystem::exists(options.bundle / kBundleDataFolder, ignored))
    return badInput("{}: holds no data; name the folder that `nebula prepare` wrote with --data",
                    options.bundle.string());
  return cloud.openData(options.data.value_or(options.bundle / kBundleDataFolder));
}

Status runEngine(LocalCloud &cloud, NetworkOptions network, EventLoop &loop,
                 const std::atomic<bool> &stop) {
  SteadyClock clock;
  Worker disk(loop);
  NEB_ASSIGN(std::unique_ptr<TcpTransport> transport,
             TcpTransport::create(cloud.bundle, cloud.settings, std::move(network)));
  Host host{clock, loop, disk, *transport};
  std::random_device entropy;
  Engine engine(cloud, host, std::uniform_int_distribution<uint64_t>()(entropy));

  // A lone cloud that has already finished ends here.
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

/// Under another score the best weights so far would be no candidate, and so be deleted.
Status checkKeptScore(RunFolder &run, const RunSettings &settings) {
  int64_t step = run.milestones().finishedStep;
  Standing saved = readStanding(run.checkpoints().pathOf(step));
  if (settings.keepBest.empty() || saved.score == settings.keepBest)
    return {};
  if (saved.bestStep > 0)
    return badInput(R"(train.keep_best is "{}", but this run has kept step {} for its {}. Put )"
                    R"(back keep_best = "{}", or start a new run in another folder)",
                    settings.keepBest, saved.bestStep, saved.score, saved.score);
  if (step > 0 && step >= settings.evalEvery)
    logWarning("train.keep_best is new to this run, so it chooses among the steps after {}", step);
  return {};
}

/// Runs the engine, in a cloud's only process or its first.
Status lead(const RunOptions &options, const proto::Bundle &bundle, const RunSettings &settings,
            const Process &process) {
  NEB_ASSIGN(NetworkOptions network, chooseNetwork(options, bundle));
  if (options.reopens)
    awaitRunFolder(options.out, kHandOver);
  NEB_ASSIGN(std::unique_ptr<RunFolder> run, openRun(options.out, options.bundle, bundle));
  NEB_TRY(checkKeptScore(*run, settings));
  if (options.profile) {
    NEB_ASSIGN(process.trace, Trace::create(options.out / kTraceFile, nameOf(bundle)));
  } else {
    process.trace = std::make_unique<Trace>(options.out / kTimelineFile, nameOf(bundle));
  }
  network.trace = process.trace.get();
  network.runId = [&run] { return run->id(); };
  LocalCloud cloud(bundle, options.bundle, settings, *run, process.device, network.trace,
                   process.cluster);
  cloud.reopens = options.reopens;
  if (options.replay)
    NEB_TRY(cloud.replayed.emplace(*options.replay, bundle).read(*options.replay));
  if (options.replay && !cloud.owns(0))
    logWarning("--replay has an effect only in cloud \"{}\", which chooses the codecs",
               cloud.nameOf(bundle.data().owner()));
  NEB_TRY(openData(options, cloud));
  cloud.fetchedFolder = fetchOptionsOf(options).folder;
  NEB_TRY(fetchWeights(bundle, fetchOptionsOf(options), process.stop));

  Status status = runEngine(cloud, std::move(network), process.loop, process.stop);
  if (options.profile)
    reportProfile(*process.trace, options.out / kTraceFile);
  else if (Status written = process.trace->finish(); !written)
    logWarning("{}", written.error().message);
  return status;
}

} // namespace

Status runCloud(const RunOptions &options, const DeviceOpener &openDevice,
                std::atomic<bool> &stop) {
  NEB_ASSIGN(proto::Bundle bundle, readBundle(options.bundle));
  NEB_ASSIGN(RunSettings settings, applyAssignments(options.assignments, bundle));
  setLogName(nameOf(bundle));
  if (options.onlyFetches)
    return fetchWeights(bundle, fetchOptionsOf(options), stop);
  Layout layout(bundle);
  EventLoop loop;
  std::unique_ptr<Trace> trace;
  auto open = [&](size_t rank, DeviceOptions device) -> Result<std::unique_ptr<Device>> {
    device.programFolder = options.bundle / layout.programFolder(layout.deviceOf(rank));
    device.warn = [](std::string_view text) { logWarning("{}", text); };
    if (options.profile && rank == 0)
      device.observeOp = [&trace](std::string_view name, Trace::Time start, Trace::Time end) {
        trace->record({"compute", "op", name, start, end});
      };
    NEB_ASSIGN(std::unique_ptr<Device> opened, openDevice(bundle.device(), device));
    return rank == 0 ? keepRows(std::move(opened), bundle, settings, options.out)
                     : std::move(opened);
  };

  if (!isOneOfSeveralRanks()) {
    NEB_TRY(checkRankCount(bundle, 1));
    int threads = bundle.threads() > 0 ? int(bundle.threads()) : usableCores();
    NEB_ASSIGN(std::unique_ptr<Device> device, open(0, {.threads = threads}));
    return lead(options, bundle, settings, {*device, nullptr, loop, trace, stop});
  }

  NEB_ASSIGN(std::unique_ptr<Mpi> mpi, Mpi::start());
  Result<std::unique_ptr<Rank>> rank = Rank::join(*mpi, bundle, std::bind_front(open, mpi->rank()));
  // All ranks have the same refusal, and one is enough to say it.
  if (!rank)
    return mpi->rank() == 0 ? tl::unexpected(rank.error()) : Status();
  Watchdog watchdog(*mpi, stop);
  if (mpi->rank() > 0) {
    (*rank)->serve();
    return {};
  }
  logInfo("{} ranks: devices = {}, replicas = {}", layout.ranks(), layout.devices, layout.replicas);
  MpiCluster cluster(*mpi, **rank, layout, loop);
  return lead(options, bundle, settings, {cluster.device(0), &cluster, loop, trace, stop});
}

} // namespace neb
