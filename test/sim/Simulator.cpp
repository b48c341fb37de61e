#include "test/sim/Simulator.h"

#include "runtime/checkpoint/CarryOver.h"
#include "runtime/engine/Memory.h"
#include "runtime/net/ArrivalGauge.h"

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <cmath>
#include <csignal>
#include <cstring>
#include <deque>

namespace neb::sim {
namespace {

constexpr Seconds kTick{0.5};

/// While this lives, the kernel refuses every write to a file, as a full disk would.
class FullDisk {
public:
  explicit FullDisk(bool isFull) : isFull(isFull) {
    if (!isFull)
      return;
    std::signal(SIGXFSZ, SIG_IGN);
    getrlimit(RLIMIT_FSIZE, &usual);
    rlimit none{0, usual.rlim_max};
    setrlimit(RLIMIT_FSIZE, &none);
  }
  ~FullDisk() {
    if (isFull)
      setrlimit(RLIMIT_FSIZE, &usual);
  }

private:
  bool isFull;
  rlimit usual{};
};

} // namespace

/// An executor whose work takes virtual time, and has its effect somewhere within that time.
class Simulator::Lane : public Executor {
public:
  Lane(Simulator &world, CloudId cloud, std::function<Seconds()> drawDuration)
      : world(world), cloud(cloud), drawDuration(std::move(drawDuration)) {}

  void submit(Work work, Done done) override {
    Seconds wait = std::max(busyUntil - world.now(), Seconds()), duration = drawDuration();
    busyUntil = world.now() + wait + duration;
    world.countWork();
    auto status = std::make_shared<Status>();
    world.inProcess(cloud, wait + duration * (0.1 + 0.8 * world.dice.fraction()),
                    [status, work = std::move(work)](Process &) { *status = work(); });
    world.inProcess(cloud, wait + duration,
                    [status, done = std::move(done)](Process &) { done(*status); });
  }

private:
  Simulator &world;
  CloudId cloud;
  std::function<Seconds()> drawDuration;
  Seconds busyUntil{};
};

/// A rank's executor under `copyTime`. It is given work only while it has none.
class Simulator::TimedLane : public Executor {
public:
  TimedLane(Simulator &world, CloudId cloud, HashDevice &device)
      : world(world), cloud(cloud), device(device) {}

  void submit(Work work, Done done) override {
    double before = device.predictedSeconds;
    Status status = work();
    world.inProcess(cloud, Seconds(device.predictedSeconds - before),
                    [status, done = std::move(done)](Process &) { done(status); });
  }

private:
  Simulator &world;
  CloudId cloud;
  HashDevice &device;
};

class Simulator::Process : public Transport, public Cluster {
public:
  Process(Simulator &world, CloudId id, std::unique_ptr<RunFolder> folder)
      : world(world), identity(world.dice.bits()), run(std::move(folder)),
        devices(Layout(world.job.bundles[id]).ranks(), HashDevice(world.job.bundles[id])),
        cloud(world.job.bundles[id], world.job.bundleFolder(id), world.job.settings, *run,
              devices[0], nullptr, this),
        compute(world, id, [&world] { return world.stageTime.value_or(draw(world, 0.1)); }),
        disk(world, id, [&world] { return world.stageTime ? Seconds(1e-3) : draw(world, 0.5); }),
        host{world, compute, disk, *this}, engine(cloud, host, identity) {
    for (HashDevice &own : devices)
      timedLanes.emplace_back(world, id, own);
  }

  ~Process() override {
    std::vector<size_t> planned = plannedTensorBytes(cloud.bundle);
    for (size_t rank = 0; rank < devices.size(); ++rank)
      EXPECT_LE(devices[rank].peakBytes, planned[cloud.layout.deviceOf(rank)]);
  }

  Device &device(size_t rank) override { return devices[rank]; }
  Executor &stageExecutor(size_t rank) override {
    return world.copyTime ? static_cast<Executor &>(timedLanes[rank]) : compute;
  }
  Executor &collectiveExecutor(size_t) override { return compute; }
  std::optional<int64_t> peakMemoryBytes(size_t) override { return std::nullopt; }

  Status copy(size_t, const Ranges &from, size_t target, const Ranges &to) override {
    for (size_t index = 0; index < from.size(); ++index)
      std::memcpy(to[index].start, from[index].start, from[index].bytes);
    devices[target].predictedSeconds += world.copyTime.value_or(Seconds()).count();
    return {};
  }

  Status collect(Collective, size_t, std::span<const Ranges>) override {
    return systemFailure("the simulator's replicas share no variables");
  }

  void send(CloudId peer, proto::Envelope envelope) override {
    Packet packet = sessions[peer].send(std::move(envelope), world.now())[0];
    world.countWork();
    totals.sentBytes += packet->size();
    world.transmit(cloud.id(), peer, packet);
  }

  void sendWhenIdle(CloudId peer, proto::Envelope envelope) override {
    Seconds wait = std::max(idleAt[peer] - world.now(), Seconds()) + draw(world, 0.2);
    idleAt[peer] = world.now() + wait;
    world.inProcess(cloud.id(), wait, [=, session = sessions[peer].id()](Process &self) {
      if (self.sessions[peer].id() == session)
        self.send(peer, envelope);
    });
  }

  Traffic traffic() const override { return totals; }

  LinkFigures figuresOf(CloudId peer) const override {
    return {gauges.contains(peer) ? gauges.at(peer).total() : Arrivals(), 1e4};
  }

  void receive(CloudId peer, const Packet &packet) {
    proto::Frame frame;
    frame.ParseFromString(packet->substr(kPacketPrefixBytes));
    gauges[peer].note(frame, world.sizeOf(packet), world.now());
    for (proto::Envelope &envelope : must(sessions[peer].receive(std::move(frame)))) {
      totals.receivedBytes += packet->size();
      totals.usefulBytes += packet->size();
      engine.onEnvelope(peer, std::move(envelope));
    }
  }

  /// Mostly short, and now and then long.
  static Seconds draw(Simulator &world, double most) {
    return Seconds(1e-4 + most * std::pow(world.dice.fraction(), 3));
  }

  Simulator &world;
  uint64_t identity;
  std::unique_ptr<RunFolder> run;
  std::vector<HashDevice> devices; ///< By rank.
  LocalCloud cloud;
  Lane compute, disk;
  std::deque<TimedLane> timedLanes;
  Host host;
  Engine engine;
  std::map<CloudId, Session> sessions;
  std::map<CloudId, ArrivalGauge> gauges;
  std::map<CloudId, Seconds> idleAt;
  Traffic totals;
};

Simulator::Simulator(ToyJob &job, uint64_t seed)
    : exits(job.bundles.size()), dice(seed), job(job), processes(job.bundles.size()),
      diskFullUntil(job.bundles.size()) {
  for (const proto::Link &link : job.bundles[0].links()) {
    Shaper shaper(link.bits_per_second(), Seconds(link.rtt_seconds()));
    wires.push_back({{link.first(), link.second()}, {shaper, shaper}});
  }
  tendWires();
}

Simulator::~Simulator() = default;

void Simulator::after(Seconds delay, std::function<void()> action) {
  events.emplace(time + delay, std::move(action));
}

void Simulator::afterWork(int count, std::function<void()> action) {
  workLeft = count;
  onWorkDone = std::move(action);
}

void Simulator::countWork() {
  if (--workLeft == 0)
    after(Process::draw(*this, 0.2), std::exchange(onWorkDone, nullptr));
}

bool Simulator::runUntil(const std::function<bool()> &isDone, Seconds limit) {
  for (Seconds deadline = time + limit; !isDone();) {
    if (events.begin()->first > deadline) {
      time = deadline;
      return false;
    }
    auto event = events.extract(events.begin());
    time = event.key();
    event.mapped()();
  }
  return true;
}

bool Simulator::runToEnd(Seconds limit) {
  return runUntil([this] { return std::ranges::none_of(processes, [](auto &p) { return !!p; }); },
                  limit);
}

void Simulator::inProcess(CloudId cloud, Seconds delay, std::function<void(Process &)> action) {
  after(delay, [this, cloud, identity = processes[cloud]->identity, action = std::move(action)] {
    if (processes[cloud] && processes[cloud]->identity == identity)
      deliver(cloud, action);
  });
}

void Simulator::deliver(CloudId cloud, const std::function<void(Process &)> &action) {
  Process &process = *processes[cloud];
  {
    FullDisk disk(time < diskFullUntil[cloud]);
    action(process);
    process.engine.advance();
  }
  if (std::optional<Status> outcome = process.engine.outcome())
    exit(cloud, *outcome);
}

void Simulator::start(CloudId cloud) {
  if (isRunning(cloud))
    return;
  exits[cloud].reset();
  auto folder = [&] {
    FullDisk disk(time < diskFullUntil[cloud]);
    return openRun(job.runFolder(cloud), job.bundleFolder(cloud), job.bundles[cloud]);
  }();
  if (!folder)
    return exit(cloud, tl::unexpected(folder.error()));
  processes[cloud] = std::make_unique<Process>(*this, cloud, std::move(*folder));
  processes[cloud]->cloud.reopens = reopens;
  if (replay)
    processes[cloud]->cloud.replayed.emplace(*replay, job.bundles[cloud]);
  must(processes[cloud]->cloud.openData(job.dataFolder(cloud)));
  deliver(cloud, [this, cloud](Process &) { tick(cloud); });
}

void Simulator::startAll() {
  for (CloudId cloud = 0; cloud < processes.size(); ++cloud)
    start(cloud);
}

void Simulator::tick(CloudId cloud) {
  inProcess(cloud, kTick, [this, cloud](Process &process) {
    for (auto &[peer, session] : process.sessions)
      transmit(cloud, peer, toPacket(session.heartbeat(time)));
    tick(cloud);
  });
}

void Simulator::exit(CloudId cloud, Status status) {
  // A process that ends by itself first delivers what it has sent.
  processes[cloud].reset();
  for (Wire &wire : wires) {
    if (std::ranges::count(wire.ends, cloud) == 0)
      continue;
    events.emplace(wire.shapers[wire.ends[1] == cloud].book(time, 1).arrival,
                   [this, &wire, connection = wire.connection] {
                     if (wire.connection == connection)
                       disconnect(wire);
                   });
    wire.isClosing = true;
  }
  exits[cloud] = std::move(status);
  if (onExit)
    onExit(cloud);
}

void Simulator::kill(CloudId cloud) {
  processes[cloud].reset();
  for (Wire &wire : wires)
    if (std::ranges::count(wire.ends, cloud) > 0)
      disconnect(wire);
}

void Simulator::terminate(CloudId cloud) {
  if (isRunning(cloud))
    deliver(cloud, [](Process &process) { process.engine.requestStop(); });
}

void Simulator::cut(size_t link, Seconds outage) {
  wires[link].downUntil = std::max(wires[link].downUntil, time + outage);
  disconnect(wires[link]);
}

void Simulator::partition(const std::set<CloudId> &clouds, Seconds outage) {
  for (size_t link = 0; link < wires.size(); ++link)
    if (clouds.contains(wires[link].ends[0]) != clouds.contains(wires[link].ends[1]))
      cut(link, outage);
}

void Simulator::setBandwidth(size_t link, double bitsPerSecond) {
  for (Shaper &shaper : wires[link].shapers)
    shaper.setBandwidth(bitsPerSecond);
}

size_t Simulator::sizeOf(const Packet &packet) const {
  proto::Frame frame;
  bool isScaled = tensorScale > 1 && frame.ParseFromString(packet->substr(kPacketPrefixBytes)) &&
                  frame.envelope().has_tensors();
  return packet->size() * (isScaled ? tensorScale : 1);
}

void Simulator::fillDisk(CloudId cloud, Seconds duration) {
  diskFullUntil[cloud] = time + duration;
}

HashDevice &Simulator::device(CloudId cloud) { return processes[cloud]->devices[0]; }

int64_t Simulator::stepsRecorded(CloudId cloud) const {
  std::string text = readFile(job.runFolder(cloud) / "metrics.jsonl").value_or("");
  return std::ranges::count(text, '\n');
}

Simulator::Wire &Simulator::wireBetween(CloudId a, CloudId b) {
  return *std::ranges::find_if(wires, [&](const Wire &wire) {
    return wire.ends == std::array{a, b} || wire.ends == std::array{b, a};
  });
}

void Simulator::tendWires() {
  for (Wire &wire : wires)
    if (!wire.connection && time >= wire.downUntil && isRunning(wire.ends[0]) &&
        isRunning(wire.ends[1]) && dice.chance(0.6))
      connect(wire);
  after(kTick * dice.fraction(), [this] { tendWires(); });
}

void Simulator::connect(Wire &wire) {
  auto [a, b] = wire.ends;
  uint64_t session = processes[a]->sessions[b].id();
  if (session == 0 || session != processes[b]->sessions[a].id())
    session = dice.bits();
  wire.connection = dice.bits();
  wire.isClosing = false;
  for (auto [self, peer] : {std::pair(a, b), std::pair(b, a)}) {
    // The connection may break after one end has taken it up, and before the other has.
    if (self == b && dice.chance(0.1))
      return disconnect(wire);
    deliver(self, [&, self, peer](Process &process) {
      bool isNew = process.sessions[peer].id() != session;
      if (isNew)
        process.sessions[peer] = Session(session);
      process.gauges[peer].resume(time);
      for (const Packet &packet : process.sessions[peer].unacknowledged())
        transmit(self, peer, packet);
      process.engine.onConnected(peer, isNew);
    });
  }
}

void Simulator::disconnect(Wire &wire) {
  if (!std::exchange(wire.connection, 0))
    return;
  // Each end notices in its own time.
  for (int end = 0; end < 2; ++end)
    if (isRunning(wire.ends[end]))
      inProcess(wire.ends[end], Process::draw(*this, 10), [&wire, end](Process &process) {
        if (!wire.connection)
          process.engine.onDisconnected(wire.ends[1 - end], "the simulator cut it");
      });
}

void Simulator::transmit(CloudId from, CloudId to, const Packet &packet) {
  Wire &wire = wireBetween(from, to);
  if (!wire.connection || wire.isClosing)
    return;
  Seconds arrival = wire.shapers[wire.ends[1] == from].book(time, sizeOf(packet)).arrival;
  events.emplace(arrival, [this, &wire, connection = wire.connection, from, to, packet,
                           receiver = processes[to]->identity] {
    if (wire.connection == connection && isRunning(to) && processes[to]->identity == receiver)
      deliver(to, [&](Process &process) { process.receive(from, packet); });
  });
}

} // namespace neb::sim
