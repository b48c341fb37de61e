// Runs the real engine, sessions and run folders of every cloud in one thread and in virtual time.
// One seed decides every delay, so a failure repeats.
#pragma once

#include "runtime/engine/Engine.h"
#include "runtime/net/Session.h"
#include "runtime/net/Shaper.h"
#include "test/sim/HashDevice.h"
#include "test/sim/ToyJob.h"

#include <map>

namespace neb::sim {

class Simulator : public Clock {
public:
  Simulator(ToyJob &job, uint64_t seed);
  ~Simulator() override;

  Seconds now() const override { return time; }
  void after(Seconds delay, std::function<void()> action);
  /// Runs `action` once so many more jobs have been submitted and envelopes sent, in all clouds.
  void afterWork(int count, std::function<void()> action);

  /// Starts the cloud's process with the job's present settings, unless it is running.
  void start(CloudId cloud);
  void startAll();
  /// Runs until `isDone`, and returns false if that takes more than `limit`.
  bool runUntil(const std::function<bool()> &isDone, Seconds limit = Seconds(3600));
  bool runToEnd(Seconds limit = Seconds(3600));

  void kill(CloudId cloud);
  void terminate(CloudId cloud);
  /// Drops what is on the link, which then carries nothing for `outage`.
  void cut(size_t link, Seconds outage);
  /// Cuts all links between those clouds and the others.
  void partition(const std::set<CloudId> &clouds, Seconds outage);
  void setBandwidth(size_t link, double bitsPerSecond);
  /// Every write to a file fails for this long.
  void fillDisk(CloudId cloud, Seconds duration);

  bool isRunning(CloudId cloud) const { return processes[cloud] != nullptr; }
  HashDevice &device(CloudId cloud);
  int64_t stepsRecorded(CloudId cloud) const;

  /// How each cloud's last process ended, unless it was killed.
  std::vector<std::optional<Status>> exits;
  std::function<void(CloudId)> onExit;
  /// How long a stage takes, if not a random time.
  std::optional<Seconds> stageTime;
  /// If set, a copy between devices takes this long, and any other stage its `predicted_seconds`.
  std::optional<Seconds> copyTime;
  bool reopens = false;                        ///< As `neb-run --reopen`.
  std::optional<std::filesystem::path> replay; ///< As `neb-run --replay`.
  /// Each byte of tensors takes a link as long as so many would.
  size_t tensorScale = 1;
  Dice dice;

private:
  class Process;
  class Lane;
  class TimedLane;

  struct Wire {
    std::array<CloudId, 2> ends;
    std::array<Shaper, 2> shapers; ///< By sender.
    uint64_t connection = 0;       ///< 0 while there is none.
    bool isClosing = false;
    Seconds downUntil{};
  };

  /// Runs `action` in the cloud's present process, if that is still alive then.
  void inProcess(CloudId cloud, Seconds delay, std::function<void(Process &)> action);
  void deliver(CloudId cloud, const std::function<void(Process &)> &action);
  void countWork();
  void tick(CloudId cloud);
  void exit(CloudId cloud, Status status);

  Wire &wireBetween(CloudId a, CloudId b);
  size_t sizeOf(const Packet &packet) const;
  void tendWires();
  void connect(Wire &wire);
  void disconnect(Wire &wire);
  void transmit(CloudId from, CloudId to, const Packet &packet);

  ToyJob &job;
  Seconds time{};
  std::multimap<Seconds, std::function<void()>> events;
  std::vector<std::unique_ptr<Process>> processes;
  std::vector<Seconds> diskFullUntil;
  std::vector<Wire> wires;
  int workLeft = 0;
  std::function<void()> onWorkDone;
};

} // namespace neb::sim
