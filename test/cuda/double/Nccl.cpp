// A double of NCCL, after its manual. The ranks, which are processes or threads, meet in a folder
// that the unique id names: each leaves its part of a collective there, and reads the others'.
#include "test/cuda/double/Card.h"

#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <set>
#include <thread>

namespace neb::fake {

using namespace cuda::api;

namespace {

constexpr int kSystemError = 2, kInvalidArgument = 4;

struct Rank {
  std::filesystem::path folder;
  int rank;
  int ranks;
  int rounds = 0;

  /// Every rank's bytes, in their order. It lets go of the card while it waits.
  std::vector<std::string> exchange(const std::string &own) {
    auto fileOf = [&](int other) {
      return folder / (std::to_string(rounds) + "." + std::to_string(other));
    };
    std::filesystem::path partial = fileOf(rank).concat(".partial");
    std::ofstream(partial) << own;
    std::filesystem::rename(partial, fileOf(rank));
    std::vector<std::string> all;
    card().mutex.unlock();
    for (int other = 0; other < ranks; ++other) {
      while (!std::filesystem::exists(fileOf(other)))
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      std::ifstream file(fileOf(other));
      all.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
      require(all.back().size() == own.size(), "all ranks make the same calls in the same order");
    }
    card().mutex.lock();
    ++rounds;
    return all;
  }
};

/// A group's calls reach their streams when it ends.
thread_local int groupDepth = 0;
thread_local std::vector<std::pair<Stream, Work>> grouped;

std::string read(const void *start, size_t bytes) {
  return {reinterpret_cast<char *>(card().memory.at(reinterpret_cast<Pointer>(start), bytes)),
          bytes};
}

void write(void *start, const void *source, size_t bytes) {
  std::memcpy(card().memory.at(reinterpret_cast<Pointer>(start), bytes), source, bytes);
}

/// Aborting a communicator ends the work that it has left on a stream.
int start(Communicator communicator, Stream stream, const std::function<void(Rank &)> &work) {
  auto lock = enter();
  require(groupDepth > 0, "the double takes collectives only in a group");
  grouped.emplace_back(stream, [work, joined = std::weak_ptr(share<Rank>(communicator))] {
    if (std::shared_ptr<Rank> rank = joined.lock())
      work(*rank);
  });
  return 0;
}

} // namespace

// NOLINTBEGIN(readability-identifier-naming)
NEB_NCCL_FUNCTIONS(NEB_EXPORT)
extern "C" {

const char *ncclGetErrorString(int result) {
  return result == kNcclInvalidUsage ? "invalid usage" : "refused";
}
const char *ncclGetLastError(Communicator) { return "said by the test double"; }

int ncclGetUniqueId(UniqueId *id) {
  std::snprintf(id->bytes, sizeof id->bytes, "%s/nccl-XXXXXX",
                std::filesystem::temp_directory_path().c_str());
  return mkdtemp(id->bytes) ? 0 : kSystemError;
}

int ncclCommInitRankConfig(Communicator *communicator, int ranks, UniqueId id, int rank,
                           NcclConfig *config) {
  auto lock = enter();
  require(config->blocking == 0, "a blocking call could have no deadline");
  if (rank < 0 || rank >= ranks || !std::filesystem::is_directory(id.bytes))
    return kInvalidArgument;
  Rank joined = {id.bytes, rank, ranks};
  std::vector<std::string> cards = joined.exchange({static_cast<char>(currentOrdinal)});
  // Two ranks cannot share a card.
  if (std::set(cards.begin(), cards.end()).size() < cards.size())
    return kNcclInvalidUsage;
  return *communicator = create<Communicator>(joined), kNcclInProgress;
}

int ncclCommAbort(Communicator communicator) { return enter(), destroy(communicator); }

int ncclCommGetAsyncError(Communicator, int *error) {
  return *error = static_cast<int>(setting("NCCL_ERROR", 0)), 0;
}

int ncclGroupStart() { return ++groupDepth, 0; }

int ncclGroupEnd() {
  auto lock = enter();
  if (groupDepth == 0)
    return kNcclInvalidUsage;
  if (--groupDepth == 0)
    for (auto &[stream, work] : std::exchange(grouped, {}))
      share<Queue>(stream)->add(work);
  return 0;
}

int ncclAllReduce(const void *terms, void *sums, size_t count, int type, int reduction,
                  Communicator communicator, Stream stream) {
  if (type != kNcclF32 || reduction != kNcclSum)
    return kInvalidArgument;
  return start(communicator, stream, [=](Rank &rank) {
    ++card().counts["all_reduces"];
    std::vector<float> total(count), part(count);
    for (const std::string &bytes : rank.exchange(read(terms, count * sizeof(float)))) {
      std::memcpy(part.data(), bytes.data(), bytes.size());
      for (size_t index = 0; index < count; ++index)
        total[index] += part[index];
    }
    write(sums, total.data(), count * sizeof(float));
  });
}

int ncclBroadcast(const void *own, void *copy, size_t count, int type, int root,
                  Communicator communicator, Stream stream) {
  if (type != kNcclBytes)
    return kInvalidArgument;
  return start(communicator, stream, [=](Rank &rank) {
    card().counts["broadcast_bytes"] += static_cast<int64_t>(count);
    write(copy, rank.exchange(read(own, count)).at(root).data(), count);
  });
}

int ncclAllGather(const void *own, void *all, size_t count, int type, Communicator communicator,
                  Stream stream) {
  auto lock = enter();
  auto joined = share<Rank>(communicator);
  auto distance = reinterpret_cast<Pointer>(own) - reinterpret_cast<Pointer>(all);
  require(distance >= count * joined->ranks || distance == count * joined->rank,
          "an all-gather in place sends from the rank's own slice");
  if (type != kNcclBytes)
    return kInvalidArgument;
  return start(communicator, stream, [=](Rank &rank) {
    ++card().counts["all_gathers"];
    std::string slices;
    for (const std::string &bytes : rank.exchange(read(own, count)))
      slices += bytes;
    write(all, slices.data(), slices.size());
  });
}
}
// NOLINTEND(readability-identifier-naming)

} // namespace neb::fake
