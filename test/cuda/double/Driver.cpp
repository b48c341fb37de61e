// A double of libcuda, after NVIDIA's "CUDA Driver API". It stands for an H100 unless the settings
// DRIVER, CARDS, CAPABILITY and MEMORY say otherwise. NEBULA_DOUBLE_COUNTS names a file to which
// it adds a line of JSON with what it was asked to do.
#include "test/cuda/double/Card.h"
#include "test/cuda/double/Grid.h"

#include <cstdio>
#include <cstring>

namespace neb::fake {

using namespace cuda::api;

namespace {

constexpr int kInvalidValue = 1, kInvalidDevice = 101, kInvalidPtx = 218, kPtxTooNew = 222;
constexpr int kNotFound = 500, kIllegalAddress = 700;

/// The place in a stream of an event's latest record.
struct Mark {
  std::shared_ptr<Queue> queue;
  size_t count = 0;
  void reach() const { queue ? queue->runTo(count) : void(); }
};

thread_local bool hasContext = false, isCapturing = false;
bool isStarted = false;
std::map<const std::byte *, std::vector<std::byte>> pinned;

int status() { return card().fault.empty() ? 0 : kIllegalAddress; }
int capability() { return static_cast<int>(setting("CAPABILITY", 90)); }
size_t totalMemory() { return setting("MEMORY", int64_t{80} << 30); }

int add(Stream stream, Work work) {
  share<Queue>(stream)->add(std::move(work));
  return status();
}

std::unique_lock<std::recursive_mutex> enterOutsideCapture() {
  require(!isCapturing, "a capturing thread must not wait, allocate or free");
  return enter();
}

/// From other memory a copy would not be asynchronous.
void requirePinned(const void *start, size_t bytes) {
  const auto *first = static_cast<const std::byte *>(start);
  auto after = pinned.upper_bound(first);
  require(after != pinned.begin() &&
              first + bytes <= std::prev(after)->first + std::prev(after)->second.size(),
          "the host's side of a copy must be pinned");
}

void writeCounts() {
  const char *path = std::getenv("NEBULA_DOUBLE_COUNTS");
  std::string line;
  for (const auto &[name, count] : std::exchange(card().counts, {}))
    line.append(line.empty() ? "\"" : ", \"")
        .append(name)
        .append("\": ")
        .append(std::to_string(count));
  if (FILE *file = path ? std::fopen(path, "a") : nullptr) {
    std::fprintf(file, "{%s}\n", line.c_str());
    std::fclose(file);
  }
}

} // namespace

Card &card() {
  static Card instance;
  return instance;
}

int64_t setting(const std::string &name, int64_t usual) {
  const char *text = std::getenv(("NEBULA_DOUBLE_" + name).c_str());
  return text ? std::stoll(text) : usual;
}

void require(bool condition, const char *rule) {
  if (condition)
    return;
  std::fprintf(stderr, "the CUDA test double: %s\n", rule);
  std::abort();
}

std::unique_lock<std::recursive_mutex> enter() {
  std::unique_lock lock(card().mutex);
  require(hasContext && card().contexts > 0, "the thread must have a current context");
  return lock;
}

void Queue::add(Work work) {
  if (captured)
    return captured->push_back(std::move(work));
  pending.push_back(std::move(work));
  ++added;
}

void Queue::runTo(size_t count) {
  require(!captured, "a capturing stream cannot be waited for");
  while (added - pending.size() < count) {
    Work work = std::move(pending.front());
    pending.pop_front();
    try {
      if (card().fault.empty())
        work();
    } catch (const Fault &fault) {
      card().fault = fault.what();
    }
  }
}

// NOLINTBEGIN(readability-identifier-naming)
NEB_DRIVER_FUNCTIONS(NEB_EXPORT)
extern "C" {

int cuInit(unsigned flags) {
  require(flags == 0, "cuInit takes no flags");
  isStarted = setting("CARDS", 1) > 0;
  return isStarted ? 0 : kNoDevice;
}

int cuGetErrorName(int, const char **name) { return *name = "CUDA_ERROR_OF_THE_DOUBLE", 0; }
int cuGetErrorString(int error, const char **text) {
  return *text = error == kIllegalAddress ? card().fault.c_str() : "refused", 0;
}
int cuDriverGetVersion(int *version) { return *version = setting("DRIVER", 13000), 0; }

int cuDeviceGetCount(int *count) {
  require(isStarted, "cuInit comes first");
  return *count = setting("CARDS", 1), 0;
}

int cuDeviceGet(int *device, int ordinal) {
  return *device = ordinal, ordinal >= 0 && ordinal < setting("CARDS", 1) ? 0 : kInvalidDevice;
}

int cuDeviceGetName(char *name, int length, int) {
  return std::snprintf(name, length, "Test Double"), 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int) {
  *value = attribute == kCapabilityMajor ? capability() / 10 : capability() % 10;
  return attribute == kCapabilityMajor || attribute == kCapabilityMinor ? 0 : kInvalidValue;
}

int cuDevicePrimaryCtxRetain(Context *context, int device) {
  std::lock_guard lock(card().mutex);
  ++card().contexts;
  card().counts["card"] = device;
  return *context = reinterpret_cast<Context>(reinterpret_cast<char *>(&card()) + device), 0;
}

int cuDevicePrimaryCtxRelease_v2(int) {
  auto lock = enter();
  if (--card().contexts > 0)
    return 0;
  require(!card().fault.empty() ||
              (card().objects.empty() && card().memory.usedBytes == 0 && pinned.empty()),
          "all memory and handles go before their context");
  card().objects.clear();
  card().memory = {};
  card().fault.clear();
  hasContext = false;
  writeCounts();
  return 0;
}

int cuCtxSetCurrent(Context context) {
  hasContext = context != nullptr;
  if (hasContext)
    currentOrdinal = int(reinterpret_cast<char *>(context) - reinterpret_cast<char *>(&card()));
  return 0;
}

int cuMemGetInfo_v2(size_t *free, size_t *total) {
  auto lock = enter();
  *total = totalMemory();
  return *free = *total - card().memory.usedBytes, 0;
}

int cuMemAlloc_v2(Pointer *start, size_t bytes) {
  auto lock = enterOutsideCapture();
  if (bytes == 0 || card().memory.usedBytes + bytes > totalMemory())
    return bytes == 0 ? kInvalidValue : kOutOfMemory;
  return *start = card().memory.allocate(bytes), 0;
}

int cuMemFree_v2(Pointer start) {
  auto lock = enterOutsideCapture();
  return card().memory.free(start), 0;
}

int cuMemHostAlloc(void **start, size_t bytes, unsigned) {
  auto lock = enterOutsideCapture();
  std::vector<std::byte> contents(bytes);
  *start = contents.data();
  return pinned[static_cast<std::byte *>(*start)] = std::move(contents), 0;
}

int cuMemFreeHost(void *start) {
  auto lock = enterOutsideCapture();
  return pinned.erase(static_cast<std::byte *>(start)) == 1 ? 0 : kInvalidValue;
}

int cuMemsetD8Async(Pointer start, unsigned char value, size_t bytes, Stream stream) {
  auto lock = enter();
  return add(stream, [=] { std::memset(card().memory.at(start, bytes), value, bytes); });
}

int cuMemcpyHtoDAsync_v2(Pointer to, const void *from, size_t bytes, Stream stream) {
  auto lock = enter();
  requirePinned(from, bytes);
  card().counts["uploaded_bytes"] += static_cast<int64_t>(bytes);
  return add(stream, [=] { std::memcpy(card().memory.at(to, bytes), from, bytes); });
}

int cuMemcpyDtoHAsync_v2(void *to, Pointer from, size_t bytes, Stream stream) {
  auto lock = enter();
  requirePinned(to, bytes);
  card().counts["downloaded_bytes"] += static_cast<int64_t>(bytes);
  return add(stream, [=] { std::memcpy(to, card().memory.at(from, bytes), bytes); });
}

int cuStreamCreate(Stream *stream, unsigned flags) {
  auto lock = enter();
  require(flags == kNonBlocking, "the double has no legacy stream to order others");
  return *stream = create<Stream>(Queue()), 0;
}

int cuStreamDestroy_v2(Stream stream) {
  auto lock = enter();
  return share<Queue>(stream)->drain(), destroy(stream);
}

/// Each query lets one piece of work run, unless the setting STALLS holds.
int cuStreamQuery(Stream stream) {
  if (setting("STALLS", 0))
    return kNotReady;
  auto lock = enterOutsideCapture();
  auto queue = share<Queue>(stream);
  if (queue->pending.empty())
    return status();
  return queue->runTo(queue->added - queue->pending.size() + 1), kNotReady;
}

int cuStreamSynchronize(Stream stream) {
  auto lock = enterOutsideCapture();
  return share<Queue>(stream)->drain(), status();
}

int cuStreamWaitEvent(Stream stream, Event event, unsigned) {
  auto lock = enter();
  require(!share<Queue>(stream)->captured, "a capture cannot wait for work outside it");
  return add(stream, [mark = *share<Mark>(event)] { mark.reach(); });
}

int cuStreamBeginCapture_v2(Stream stream, int mode) {
  auto lock = enterOutsideCapture();
  require(mode == kCaptureThisThread, "a global capture would forbid other threads' copies");
  share<Queue>(stream)->captured.emplace();
  return isCapturing = true, 0;
}

int cuStreamEndCapture(Stream stream, Graph *graph) {
  auto lock = enter();
  require(std::exchange(isCapturing, false), "the thread that began a capture ends it");
  return *graph = create<Graph>(*std::exchange(share<Queue>(stream)->captured, {})), 0;
}

int cuEventCreate(Event *event, unsigned) {
  auto lock = enter();
  return *event = create<Event>(Mark()), 0;
}

int cuEventRecord(Event event, Stream stream) {
  auto lock = enter();
  auto queue = share<Queue>(stream);
  return *share<Mark>(event) = {queue, queue->added}, status();
}

int cuEventSynchronize(Event event) {
  auto lock = enterOutsideCapture();
  return share<Mark>(event)->reach(), status();
}

int cuModuleLoadDataEx(Module *module, const void *image, unsigned count, int *options,
                       void **values) {
  auto lock = enterOutsideCapture();
  require(count == 2 && options[0] == kErrorLog && options[1] == kErrorLogBytes,
          "the double knows only the error log's options");
  try {
    Assembly parsed = parsePtx(static_cast<const char *>(image));
    // CUDA 12.0 knows PTX 8.0, and 12.8 knows 8.7.
    if (parsed.version > (setting("DRIVER", 13000) < 12080 ? 80 : 87))
      return kPtxTooNew;
    if (parsed.target > capability())
      return kInvalidPtx;
    return *module = create<Module>(std::move(parsed)), 0;
  } catch (const Fault &fault) {
    std::snprintf(static_cast<char *>(values[0]), reinterpret_cast<size_t>(values[1]), "%s",
                  fault.what());
    return kInvalidPtx;
  }
}

int cuModuleGetFunction(Function *function, Module module, const char *name) {
  auto lock = enter();
  auto &kernels = share<Assembly>(module)->kernels;
  if (!kernels.contains(name))
    return kNotFound;
  return *function = reinterpret_cast<Function>(&kernels[name]), 0;
}

int cuFuncSetAttribute(Function function, int attribute, int bytes) {
  auto lock = enter();
  int mostKibibytes = capability() == 80 ? 163 : capability() == 90 ? 227 : 99;
  if (attribute != kMostSharedBytes || bytes > mostKibibytes << 10)
    return kInvalidValue;
  return reinterpret_cast<Kernel *>(function)->mostSharedBytes = bytes, 0;
}

int cuLaunchKernel(Function function, unsigned blocks, unsigned blocksY, unsigned blocksZ,
                   unsigned threads, unsigned threadsY, unsigned threadsZ, unsigned sharedBytes,
                   Stream stream, void **arguments, void **extra) {
  auto lock = enter();
  const auto *kernel = reinterpret_cast<Kernel *>(function);
  require(blocksY * blocksZ * threadsY * threadsZ == 1 && threads % 32 == 0 && !extra,
          "the double runs grids of one dimension and whole warps");
  if (blocks == 0 || blocks > INT32_MAX || threads == 0 || threads > kernel->mostThreads ||
      threads > 1024 || sharedBytes > kernel->mostSharedBytes || kernel->parameters * 8 > 4096)
    return kInvalidValue;
  Launch launch = {kernel, blocks, threads, sharedBytes};
  for (int index = 0; index < kernel->parameters; ++index)
    launch.arguments.push_back(*static_cast<uint64_t *>(arguments[index]));
  ++card().counts["kernel_calls"];
  return add(stream, [launch] { runGrid(launch, card().memory); });
}

int cuGraphInstantiateWithFlags(GraphExec *executable, Graph graph, unsigned long long flags) {
  auto lock = enterOutsideCapture();
  ++card().counts["graphs"];
  return *executable = create<GraphExec>(*share<std::vector<Work>>(graph)), 0;
}

int cuGraphLaunch(GraphExec executable, Stream stream) {
  auto lock = enter();
  ++card().counts["graph_launches"];
  for (const Work &work : *share<std::vector<Work>>(executable))
    add(stream, work);
  return status();
}

int cuEventDestroy_v2(Event event) { return enter(), destroy(event); }
int cuModuleUnload(Module module) { return enter(), destroy(module); }
int cuGraphDestroy(Graph graph) { return enter(), destroy(graph); }
int cuGraphExecDestroy(GraphExec executable) { return enter(), destroy(executable); }
}
// NOLINTEND(readability-identifier-naming)

} // namespace neb::fake
