#include "runtime/cluster/MpiCluster.h"

namespace neb {

class MpiCluster::RemoteAllocation final : public Allocation {
public:
  RemoteAllocation(MpiCluster &cluster, size_t rank, DeviceAddress start)
      : cluster(cluster), rank(rank), start(start) {}
  ~RemoteAllocation() override {
    std::ignore = cluster.perform({{rank, Lane::Memory, {{Opcode::Free}, {{start}}}}});
  }
  DeviceAddress address() const override { return start; }

private:
  MpiCluster &cluster;
  size_t rank;
  DeviceAddress start;
};

class MpiCluster::RemoteDevice final : public Device {
public:
  RemoteDevice(MpiCluster &cluster, size_t rank) : cluster(cluster), rank(rank) {}

  Result<std::unique_ptr<Allocation>> allocate(size_t bytes) override {
    NEB_ASSIGN(uint64_t start,
               cluster.perform({{rank, Lane::Memory, {{Opcode::Allocate, {bytes}}}}}));
    return std::make_unique<RemoteAllocation>(cluster, rank, std::bit_cast<DeviceAddress>(start));
  }

  Status upload(std::span<const std::byte> source, DeviceAddress target) override {
    return move(Opcode::Receive, {target, source.size()},
                [&] { cluster.mpi.send(rank, kHostTensorTag, source); });
  }

  Status download(DeviceAddress source, std::span<std::byte> target) override {
    return move(Opcode::Send, {source, target.size()},
                [&] { cluster.mpi.receive(rank, kHostTensorTag, target); });
  }

  Status run(size_t entry, const StageBindings &bindings) override {
    Command command{{Opcode::Run, {entry, bindings.arguments.size(), bindings.results.size()}}};
    for (auto addresses : {bindings.arguments, bindings.results, bindings.variables})
      for (DeviceAddress address : addresses)
        command.tensors.push_back({address});
    NEB_TRY(cluster.perform({{rank, Lane::Stages, std::move(command)}}));
    return {};
  }

  size_t scratchBytes() const override {
    return cluster.perform({{rank, Lane::Memory, {{Opcode::MeasureScratch}}}}).value_or(0);
  }

private:
  Status move(Opcode opcode, DeviceRange tensor, const std::function<void()> &ownEnd) {
    NEB_TRY(
        cluster.perform({{rank, Lane::Memory, {{opcode, {0, kHostTensorTag}}, {tensor}}}}, ownEnd));
    return {};
  }

  MpiCluster &cluster;
  size_t rank;
};

MpiCluster::MpiCluster(Mpi &mpi, Rank &self, const Layout &layout, EventLoop &loop)
    : mpi(mpi), self(self), layout(layout), memoryLanes(layout.ranks()) {
  for (size_t rank = 0; rank < layout.ranks(); ++rank) {
    stageWorkers.emplace_back(loop);
    if (rank > 0)
      remoteDevices.push_back(std::make_unique<RemoteDevice>(*this, rank));
    if (rank < layout.devices)
      collectiveWorkers.emplace_back(loop);
  }
}

MpiCluster::~MpiCluster() {
  for (Lane lane : kLanes) {
    std::vector<Call> farewells;
    for (size_t rank = 1; rank < layout.ranks(); ++rank)
      farewells.push_back({rank, lane, {{Opcode::Leave}}});
    std::ignore = perform(farewells);
  }
}

Device &MpiCluster::device(size_t rank) {
  return rank == 0 ? self.device() : *remoteDevices[rank - 1];
}

Reply MpiCluster::perform(const std::vector<Call> &calls, const std::function<void()> &meanwhile) {
  std::vector<std::unique_lock<std::mutex>> locks;
  for (const auto &[rank, lane, command] : calls) {
    if (rank > 0 && lane == Lane::Memory)
      locks.emplace_back(memoryLanes[rank]);
    if (rank > 0)
      self.send(rank, lane, command);
  }
  if (meanwhile)
    meanwhile();
  Reply outcome = 0;
  auto note = [&](Reply reply) { outcome = outcome ? std::move(reply) : outcome; };
  for (const Call &call : calls)
    if (call.rank == 0)
      note(self.execute(call.command));
  for (const Call &call : calls)
    if (call.rank > 0)
      note(self.await(call.rank, call.lane));
  return outcome;
}

Status MpiCluster::copy(size_t source, const Ranges &from, size_t target, const Ranges &to) {
  // The source may be in the middle of a stage. The target is not, since this copy is its stage.
  NEB_TRY(perform({{source, Lane::Memory, {{Opcode::Send, {target, kDeviceTensorTag}}, from}},
                   {target, Lane::Stages, {{Opcode::Receive, {source, kDeviceTensorTag}}, to}}}));
  return {};
}

Status MpiCluster::collect(Collective collective, size_t device,
                           std::span<const Ranges> byReplica) {
  Opcode opcode = collective == Collective::AllReduce ? Opcode::AllReduce : Opcode::AllGather;
  std::vector<Call> calls;
  for (const Ranges &tensors : byReplica)
    calls.push_back({layout.rankOf(calls.size(), device), Lane::Collectives, {{opcode}, tensors}});
  NEB_TRY(perform(calls));
  return {};
}

std::optional<int64_t> MpiCluster::peakMemoryBytes(size_t rank) {
  uint64_t bytes = perform({{rank, Lane::Memory, {{Opcode::Measure}}}}).value_or(0);
  return bytes > 0 ? std::optional<int64_t>(bytes) : std::nullopt;
}

} // namespace neb
