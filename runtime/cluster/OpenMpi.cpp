#include "runtime/cluster/Mpi.h"

#define OMPI_SKIP_MPICXX
#include <dlfcn.h>
#include <malloc.h>
#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <thread>
#include <vector>

namespace neb {
namespace {

using namespace std::chrono_literals;

/// Open MPI has kept this interface since version 3.
constexpr const char *kLibrary = "libmpi.so.40";

/// MPI counts in `int`.
constexpr size_t kMostBytes = size_t{1} << 30;

struct Library {
  template <typename T>
  T find(const char *name) {
    void *symbol = dlsym(handle, name);
    isWhole = isWhole && symbol;
    return reinterpret_cast<T>(symbol);
  }

  void *handle;
  bool isWhole = true;

#define NEB_MPI_FUNCTION(name)                                                                     \
  decltype(&MPI_##name) name = find<decltype(&MPI_##name)>("MPI_" #name)
  // NOLINTBEGIN(readability-identifier-naming): these keep MPI's names.
  NEB_MPI_FUNCTION(Init_thread);
  NEB_MPI_FUNCTION(Finalize);
  NEB_MPI_FUNCTION(Comm_rank);
  NEB_MPI_FUNCTION(Comm_size);
  NEB_MPI_FUNCTION(Comm_split);
  NEB_MPI_FUNCTION(Isend);
  NEB_MPI_FUNCTION(Request_free);
  NEB_MPI_FUNCTION(Irecv);
  NEB_MPI_FUNCTION(Iprobe);
  NEB_MPI_FUNCTION(Get_count);
  NEB_MPI_FUNCTION(Testall);
  NEB_MPI_FUNCTION(Ibcast);
  NEB_MPI_FUNCTION(Iallgather);
  NEB_MPI_FUNCTION(Iallreduce);
  // NOLINTEND(readability-identifier-naming)
#undef NEB_MPI_FUNCTION

  // What MPI_COMM_WORLD and its like stand for, which would otherwise need the linker.
  MPI_Comm world = find<MPI_Comm>("ompi_mpi_comm_world");
  MPI_Datatype byte = find<MPI_Datatype>("ompi_mpi_byte");
  MPI_Datatype word = find<MPI_Datatype>("ompi_mpi_uint64_t");
  MPI_Datatype real = find<MPI_Datatype>("ompi_mpi_float");
  MPI_Op sum = find<MPI_Op>("ompi_mpi_op_sum");
};

class OpenMpi final : public Mpi {
public:
  explicit OpenMpi(const Library &library) : mpi(library), group(library.world) {
    mpi.Comm_rank(mpi.world, &worldRank);
    mpi.Comm_size(mpi.world, &worldSize);
    groupSize = worldSize;
  }
  ~OpenMpi() override { mpi.Finalize(); }

  size_t rank() const override { return worldRank; }
  size_t size() const override { return worldSize; }

  void send(size_t target, int tag, std::span<const std::byte> bytes) override {
    transfer(bytes, [&](const std::byte *start, int count, MPI_Request *request) {
      mpi.Isend(start, count, mpi.byte, int(target), tag, mpi.world, request);
    });
  }

  void post(size_t target, int tag, std::string_view text) override {
    std::scoped_lock lock(mutex);
    MPI_Request request;
    mpi.Isend(text.data(), int(text.size()), mpi.byte, int(target), tag, mpi.world, &request);
    mpi.Request_free(&request);
  }

  void receive(size_t source, int tag, Bytes bytes) override {
    transfer(bytes, [&](std::byte *start, int count, MPI_Request *request) {
      mpi.Irecv(start, count, mpi.byte, int(source), tag, mpi.world, request);
    });
  }

  std::string receive(size_t source, int tag) override {
    std::optional<std::string> message;
    poll([&] { return (message = receiveIfThere(source, tag)).has_value(); });
    return std::move(*message);
  }

  std::optional<std::string> receiveIfThere(size_t source, int tag) override {
    int isThere = 0, count = 0;
    MPI_Status status;
    {
      std::scoped_lock lock(mutex);
      // A probe that finds nothing takes in what has come, and only the next one sees that.
      for (int probe = 0; probe < 2 && !isThere; ++probe)
        mpi.Iprobe(int(source), tag, mpi.world, &isThere, &status);
      if (!isThere)
        return std::nullopt;
      mpi.Get_count(&status, mpi.byte, &count);
    }
    std::string message(count, '\0');
    receive(source, tag, std::as_writable_bytes(std::span(message)));
    return message;
  }

  void joinGroup(int number) override {
    std::scoped_lock lock(mutex);
    mpi.Comm_split(mpi.world, number, worldRank, &group);
    mpi.Comm_size(group, &groupSize);
  }

  void broadcast(Bytes bytes) override {
    transfer(bytes, [&](std::byte *start, int count, MPI_Request *request) {
      mpi.Ibcast(start, count, mpi.byte, /*root=*/0, group, request);
    });
  }

  void allGather(std::span<const Bytes> buffers) override {
    complete(buffers.size(), [&](size_t i, MPI_Request *request) {
      mpi.Iallgather(MPI_IN_PLACE, 0, mpi.word, buffers[i].data(),
                     int(buffers[i].size() / sizeof(uint64_t) / groupSize), mpi.word, group,
                     request);
    });
  }

  void allReduce(std::span<const Bytes> buffers) override {
    std::vector<std::vector<std::byte>> copies(buffers.size());
    complete(buffers.size(), [&](size_t i, MPI_Request *request) {
      int count = int(buffers[i].size() / sizeof(float));
      // With fewer values than ranks, Open MPI falls back on a ring that goes wrong in place.
      if (count < groupSize)
        copies[i].assign(buffers[i].begin(), buffers[i].end());
      mpi.Iallreduce(copies[i].empty() ? MPI_IN_PLACE : copies[i].data(), buffers[i].data(), count,
                     mpi.real, mpi.sum, group, request);
    });
  }

private:
  /// Each nap is a small share of the wait so far, which bounds both the delay and the polling.
  static void poll(const auto &isDone) {
    auto start = std::chrono::steady_clock::now();
    while (!isDone())
      std::this_thread::sleep_for(std::clamp<std::chrono::nanoseconds>(
          (std::chrono::steady_clock::now() - start) / 32, 10us, 2ms));
  }

  /// Starts `count` operations, and waits for all.
  void complete(size_t count, const auto &begin) {
    std::vector<MPI_Request> requests(count);
    {
      std::scoped_lock lock(mutex);
      for (size_t i = 0; i < count; ++i)
        begin(i, &requests[i]);
    }
    poll([&] {
      std::scoped_lock lock(mutex);
      int isDone = 0;
      // Each test takes a collective one round further.
      for (int test = 0; test < 4 && !isDone; ++test)
        mpi.Testall(int(count), requests.data(), &isDone, MPI_STATUSES_IGNORE);
      return isDone;
    });
  }

  void transfer(auto bytes, const auto &begin) {
    complete(bytes.size() / kMostBytes + 1, [&](size_t i, MPI_Request *request) {
      auto rest = bytes.subspan(i * kMostBytes);
      begin(rest.data(), int(std::min(rest.size(), kMostBytes)), request);
    });
  }

  const Library mpi;
  std::mutex mutex;
  MPI_Comm group;
  int worldRank = 0, worldSize = 0, groupSize = 0;
};

/// A library of another release than the launcher's does not find the other ranks. Open MPI 5's
/// mpirun says where its own is, which may be off the loader's path, as in a conda environment.
std::filesystem::path findLibrary() {
  const char *folder = std::getenv("OMPI_LIBDIR_LOC");
  std::filesystem::path own = std::filesystem::path(folder ? folder : "") / kLibrary;
  std::error_code ignored;
  return std::filesystem::exists(own, ignored) ? own : kLibrary;
}

} // namespace

Result<std::unique_ptr<Mpi>> Mpi::start() {
  // Open MPI's components look its symbols up globally.
  void *handle = dlopen(findLibrary().c_str(), RTLD_NOW | RTLD_GLOBAL);
  if (!handle)
    return systemFailure("devices and replicas need Open MPI; install it (openmpi-bin), or put it "
                         "on LD_LIBRARY_PATH: {}",
                         dlerror());
  Library library{handle};
  // Left to itself, Open MPI sums in place by a tree, whose root does all the work. In
  // Rabenseifner's algorithm each rank sums a slice, and its traffic does not grow with the ranks.
  setenv("OMPI_MCA_coll_libnbc_iallreduce_algorithm", "rabenseifner", /*overwrite=*/1);
  int provided = MPI_THREAD_SINGLE;
  if (!library.isWhole ||
      library.Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided) != MPI_SUCCESS ||
      provided < MPI_THREAD_SERIALIZED)
    return systemFailure("{} is not an Open MPI that several threads may call", kLibrary);
  // Each reduction allocates scratch memory. If freeing that gave it back to the kernel, the page
  // faults would take four times as long as the reduction.
  mallopt(M_MMAP_THRESHOLD, 4 << 20);
  mallopt(M_TRIM_THRESHOLD, 32 << 20);
  auto mpi = std::make_unique<OpenMpi>(library);
  if (mpi->size() == 1)
    return badInput("several ranks were started, but the {} that was loaded is of another Open MPI "
                    "than the launcher, and finds none of the others; put the launcher's lib "
                    "folder on LD_LIBRARY_PATH",
                    kLibrary);
  return mpi;
}

} // namespace neb
