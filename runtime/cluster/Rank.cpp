#include "runtime/cluster/Rank.h"

#include "runtime/checkpoint/RunFolder.h"
#include "runtime/cluster/MpiCollectives.h"
#include "runtime/cluster/Watchdog.h"
#include "runtime/log/Log.h"
#include "support/Cores.h"

#include <sched.h>
#include <unistd.h>

#include <cstring>
#include <set>
#include <thread>

namespace neb {
namespace {

using Text = std::array<char, 128>;

template <typename Array>
Array fixedText(std::string_view text) {
  Array letters{};
  text.copy(letters.data(), letters.size() - 1);
  return letters;
}

/// Gives every rank's value to every rank.
template <typename T>
std::vector<T> allGather(Mpi &mpi, const T &own) {
  static_assert(sizeof(T) % sizeof(uint64_t) == 0);
  std::vector<T> all(mpi.size(), own);
  Mpi::Bytes bytes = std::as_writable_bytes(std::span(all));
  mpi.allGather({&bytes, 1});
  return all;
}

struct RankInfo {
  Text release{}, bundle{}, machine{};
  cpu_set_t cores{};
};

RankInfo describeRank(const proto::Bundle &bundle) {
  RankInfo own{fixedText<Text>(NEBULA_VERSION),
               fixedText<Text>(bundle.checksums().at(kBundleFile))};
  gethostname(own.machine.data(), own.machine.size() - 1);
  sched_getaffinity(0, sizeof own.cores, &own.cores);
  return own;
}

Status checkRanks(std::span<const RankInfo> all, const proto::Bundle &bundle) {
  for (size_t rank = 1; rank < all.size(); ++rank)
    if (all[rank].release != all[0].release || all[rank].bundle != all[0].bundle)
      return badInput("rank {} on {} has another {} than rank 0 on {}; give all ranks the same",
                      rank, all[rank].machine.data(),
                      all[rank].release != all[0].release ? "release of neb-run" : "bundle",
                      all[0].machine.data());
  return checkRankCount(bundle, all.size());
}

/// Ranks that may run on the same cores of one machine share them out, and all on it share its
/// quota.
void shareMachine(std::span<const RankInfo> all, size_t own, DeviceOptions &options) {
  int neighbours = 0, sharers = 0;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank].machine != all[own].machine)
      continue;
    ++neighbours;
    options.localRank += rank < own;
    sharers += CPU_EQUAL(&all[rank].cores, &all[own].cores);
  }
  if (options.threads == 0)
    options.threads =
        std::max(1, std::min(CPU_COUNT(&all[own].cores) / sharers,
                             coreQuota().value_or(CPU_SETSIZE * neighbours) / neighbours));
}

/// The first of the ranks' failures, in all of them.
Status agree(Mpi &mpi, const Status &own) {
  struct alignas(uint64_t) Verdict {
    ExitStatus status = ExitStatus::Success;
    std::array<char, 1024> message{};
  } verdict;
  if (!own)
    verdict = {own.error().status, fixedText<decltype(verdict.message)>(own.error().message)};
  for (size_t rank = 0; const Verdict &other : allGather(mpi, verdict)) {
    if (other.status != ExitStatus::Success)
      return tl::unexpected(
          Error{other.status, fmt::format("rank {}: {}", rank, other.message.data())});
    ++rank;
  }
  return {};
}

struct ReplyHead {
  uint64_t status = 0;
  uint64_t value = 0;
};

/// A message is a head of fixed size, and then the rest.
template <typename Head>
void sendMessage(Mpi &mpi, size_t rank, Lane lane, const Head &head,
                 std::span<const std::byte> rest) {
  std::vector<std::byte> message(sizeof head + rest.size());
  std::memcpy(message.data(), &head, sizeof head);
  std::ranges::copy(rest, message.begin() + sizeof head);
  mpi.send(rank, int(lane), message);
}

template <typename Head>
std::string receiveMessage(Mpi &mpi, size_t rank, Lane lane, Head &head) {
  std::string message = mpi.receive(rank, int(lane));
  std::memcpy(&head, message.data(), sizeof head);
  return message.substr(sizeof head);
}

} // namespace

bool isOneOfSeveralRanks() {
  // The first is Open MPI's mpirun. Slurm's srun counts only if it offers PMIx, as without that its
  // tasks know nothing of each other.
  const char *count = std::getenv("OMPI_COMM_WORLD_SIZE");
  if (!count && std::getenv("PMIX_RANK"))
    count = std::getenv("SLURM_STEP_NUM_TASKS");
  return count && std::string_view(count) != "1";
}

Status checkRankCount(const proto::Bundle &bundle, size_t count) {
  Layout layout(bundle);
  if (count == layout.ranks())
    return {};
  // Such a launcher starts each process by itself, as far as Open MPI can tell.
  if (const char *size = std::getenv("PMI_SIZE"); count == 1 && size && size != std::string("1"))
    return badInput("neb-run was started by the launcher of MPICH or Intel MPI, or by srun without "
                    "PMIx, and it works only with Open MPI; start it with Open MPI's `mpirun -n "
                    "{0}` (openmpi-bin), or with `srun --mpi=pmix -n {0}`",
                    layout.ranks());
  return badInput(
      "cloud \"{0}\" has devices = {1} and replicas = {2}, so it takes {3} {4}, and "
      "was started with {5}; start neb-run {6}",
      bundle.clouds(int(bundle.cloud())).name(), layout.devices, layout.replicas, layout.ranks(),
      layout.ranks() == 1 ? "rank" : "ranks", count,
      layout.ranks() == 1
          ? "by itself"
          : fmt::format("with `mpirun -n {0}` or `srun --mpi=pmix -n {0}`", layout.ranks()));
}

Result<std::unique_ptr<Rank>> Rank::join(Mpi &mpi, const proto::Bundle &bundle,
                                         const Opener &open) {
  std::vector<RankInfo> all = allGather(mpi, describeRank(bundle));
  NEB_TRY(checkRanks(all, bundle));
  DeviceOptions options{.threads = int(bundle.threads())};
  shareMachine(all, mpi.rank(), options);
  Result<std::unique_ptr<Device>> device = open(options);
  NEB_TRY(agree(mpi, device ? Status() : tl::unexpected(device.error())));
  auto rank = std::make_unique<Rank>(mpi, std::move(*device));
  rank->joinReplicas(Layout(bundle));
  rank->joinPipeline(bundle);
  return rank;
}

void Rank::joinReplicas(const Layout &layout) {
  if (layout.replicas == 1)
    return;
  mpi.joinGroup(int(layout.deviceOf(mpi.rank())));
  DeviceGroup group{int(layout.replicaOf(mpi.rank())), int(layout.replicas),
                    [this](std::span<std::byte> bytes) {
                      mpi.broadcast(bytes);
                      return Status();
                    }};
  Result<std::unique_ptr<CardCollectives>> own = ownDevice->join(group);
  if (!own)
    abandonRanks(fmt::format("rank {}: {}", mpi.rank(), own.error().message));
  collectives = *own ? std::move(*own) : collectThroughMpi(mpi, *ownDevice, group);
}

/// All ranks take the pairs in one order, so none waits for one that waits for it.
void Rank::joinPipeline(const proto::Bundle &bundle) {
  Layout layout(bundle);
  size_t own = mpi.rank(), replica = layout.replicaOf(own);
  std::set<std::pair<size_t, size_t>> pairs;
  for (const proto::Graph &graph : bundle.graphs())
    for (const proto::Stage &stage : graph.stages())
      if (stage.has_copies_from())
        pairs.emplace(layout.rankOf(replica, stage.copies_from()),
                      layout.rankOf(replica, stage.device()));
  for (auto [source, target] : pairs) {
    if (own != source && own != target)
      continue;
    auto broadcast = [&](std::span<std::byte> bytes) {
      own == source ? mpi.send(target, kDeviceTensorTag, bytes)
                    : mpi.receive(source, kDeviceTensorTag, bytes);
      return Status();
    };
    auto channel = ownDevice->join({own == target, 2, broadcast});
    // Both ends must take the same way.
    size_t peer = source + target - own;
    mpi.post(peer, kDeviceTensorTag, channel && *channel ? "joined" : "");
    bool hasPeerJoined = !mpi.receive(peer, kDeviceTensorTag).empty();
    if (!channel)
      logWarning("tensors from rank {} to rank {} pass through the host, which is slower: {}",
                 source, target, channel.error().message);
    else if (*channel && hasPeerJoined)
      channels[{source, target}] = std::move(*channel);
  }
}

void Rank::send(size_t rank, Lane lane, const Command &command) {
  sendMessage(mpi, rank, lane, command.head, std::as_bytes(std::span(command.tensors)));
}

Reply Rank::await(size_t rank, Lane lane) {
  ReplyHead head;
  std::string message = receiveMessage(mpi, rank, lane, head);
  if (head.status == 0)
    return head.value;
  return tl::unexpected(Error{ExitStatus(head.status), fmt::format("rank {}: {}", rank, message)});
}

void Rank::serve() {
  std::vector<std::jthread> lanes;
  lanes.reserve(kLanes.size());
  for (Lane lane : kLanes)
    lanes.emplace_back([this, lane] { serve(lane); });
}

void Rank::serve(Lane lane) {
  for (Command command{{Opcode::Measure}}; command.head.opcode != Opcode::Leave;) {
    std::string tensors = receiveMessage(mpi, 0, lane, command.head);
    command.tensors.resize(tensors.size() / sizeof(DeviceRange));
    std::ranges::copy(asBytes(tensors), std::as_writable_bytes(std::span(command.tensors)).begin());
    if (Reply reply = execute(command))
      sendMessage(mpi, 0, lane, ReplyHead{.value = *reply}, {});
    else
      sendMessage(mpi, 0, lane, ReplyHead{uint64_t(reply.error().status)},
                  asBytes(reply.error().message));
  }
}

Reply Rank::execute(const Command &command) {
  // The other ranks would wait for ever for one that fails in the middle of these.
  auto together = [&](const Status &status) {
    if (!status)
      abandonRanks(fmt::format("rank {}: {}", mpi.rank(), status.error().message));
  };
  switch (command.head.opcode) {
  case Opcode::Allocate:
    return allocate(command.head.numbers[0]);
  case Opcode::Free:
    allocations.erase(command.tensors[0].start);
    break;
  case Opcode::Send:
  case Opcode::Receive:
    together(move(command));
    break;
  case Opcode::Run:
    NEB_TRY(run(command));
    break;
  case Opcode::AllReduce:
    together(collectives->allReduce(command.tensors));
    break;
  case Opcode::AllGather:
    together(collectives->allGather(command.tensors));
    break;
  case Opcode::Measure:
    return peakMemoryOf(*ownDevice).value_or(0);
  case Opcode::MeasureScratch:
    return ownDevice->scratchBytes();
  case Opcode::Leave:
    break;
  }
  return 0;
}

Reply Rank::allocate(size_t bytes) {
  NEB_ASSIGN(std::unique_ptr<Allocation> allocation, ownDevice->allocate(bytes));
  DeviceAddress address = allocation->address();
  allocations[address] = std::move(allocation);
  return std::bit_cast<uint64_t>(address);
}

Status Rank::move(const Command &command) {
  auto [peer, tag, unused] = command.head.numbers;
  auto channel = channels.find(command.head.opcode == Opcode::Send ? std::pair(mpi.rank(), peer)
                                                                   : std::pair(peer, mpi.rank()));
  if (tag == kDeviceTensorTag && channel != channels.end())
    return channel->second->broadcast(command.tensors);
  bool isStaged = !ownDevice->isHostMemory();
  std::vector<std::byte> staging;
  for (auto [start, size] : command.tensors) {
    staging.resize(isStaged ? size : 0);
    Mpi::Bytes bytes(isStaged ? staging.data() : start, size);
    if (command.head.opcode == Opcode::Send) {
      NEB_TRY(isStaged ? ownDevice->download(start, bytes) : Status());
      mpi.send(peer, int(tag), bytes);
    } else {
      mpi.receive(peer, int(tag), bytes);
      NEB_TRY(isStaged ? ownDevice->upload(bytes, start) : Status());
    }
  }
  return {};
}

Status Rank::run(const Command &command) {
  auto [entry, arguments, results] = command.head.numbers;
  std::vector<DeviceAddress> addresses(command.tensors.size());
  std::ranges::transform(command.tensors, addresses.begin(), &DeviceRange::start);
  std::span all(addresses);
  return ownDevice->run(entry, {all.first(arguments), all.subspan(arguments, results),
                                all.subspan(arguments + results)});
}

} // namespace neb
