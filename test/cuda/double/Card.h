// The state behind the doubles of the driver, cuBLAS and NCCL.
//
// Work on a stream runs as late as CUDA allows: only when the host waits for it, or for something
// that depends on it. So a missing wait or event shows as a wrong result in every run.
#pragma once

#include "backends/cuda/runtime/Api.h"
#include "test/cuda/double/Memory.h"

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

namespace neb::fake {

using Work = std::function<void()>;

struct Queue {
  void add(Work work);
  /// Runs work until this many pieces have run since the stream was made.
  void runTo(size_t count);
  void drain() { runTo(added); }

  std::deque<Work> pending;
  size_t added = 0;
  std::optional<std::vector<Work>> captured;
};

struct Card {
  std::recursive_mutex mutex;
  GlobalMemory memory;
  int contexts = 0;
  std::map<const void *, std::shared_ptr<void>> objects; ///< By handle.
  /// What a kernel did wrong. It spoils every later call, until the context is released.
  std::string fault;
  std::map<std::string, int64_t> counts;
};

Card &card();

/// The number in the environment variable `NEBULA_DOUBLE_<name>`.
int64_t setting(const std::string &name, int64_t usual);

/// A breach of the interface's rules is the caller's bug, so it ends the process.
void require(bool condition, const char *rule);

/// Which card the calling thread's context was opened on. One `Card` plays them all.
inline thread_local int currentOrdinal = 0;

/// Holds the card for one call. The calling thread must have a context.
std::unique_lock<std::recursive_mutex> enter();

template <typename Handle, typename Object>
Handle create(Object object) {
  auto owned = std::make_shared<Object>(std::move(object));
  card().objects[static_cast<const void *>(owned.get())] = owned;
  return reinterpret_cast<Handle>(owned.get());
}

template <typename Object>
std::shared_ptr<Object> share(const void *handle) {
  auto found = card().objects.find(handle);
  require(found != card().objects.end(), "a handle must be alive");
  return std::static_pointer_cast<Object>(found->second);
}

inline int destroy(const void *handle) {
  require(card().objects.erase(handle) == 1, "a handle is destroyed once");
  return 0;
}

/// Declares each function with the type that Nebula calls it by, so a definition cannot differ.
#define NEB_EXPORT(name, suffix, ...)                                                              \
  extern "C" __attribute__((visibility("default"))) std::type_identity_t<__VA_ARGS__> name##suffix;

} // namespace neb::fake
