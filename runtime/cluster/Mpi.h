// The little of MPI that Nebula uses. Any thread may call it, and a wait sleeps where MPI's own
// would spin, since the cores are needed for stages. If MPI itself fails, it ends all ranks.
#pragma once

#include "support/Error.h"

#include <memory>
#include <optional>
#include <span>
#include <string>

namespace neb {

class Mpi {
public:
  using Bytes = std::span<std::byte>;

  /// Loads the library and joins the other processes that the launcher started.
  static Result<std::unique_ptr<Mpi>> start();
  /// Waits for the other ranks to end too.
  virtual ~Mpi() = default;

  virtual size_t rank() const = 0;
  virtual size_t size() const = 0;

  virtual void send(size_t target, int tag, std::span<const std::byte> bytes) = 0;
  /// Does not wait, as `send` does even for a few bytes once the target has stopped taking them in.
  /// So `text` must last as long as the process.
  virtual void post(size_t target, int tag, std::string_view text) = 0;
  virtual void receive(size_t source, int tag, Bytes bytes) = 0;
  /// For a message whose size only the sender knows.
  virtual std::string receive(size_t source, int tag) = 0;
  virtual std::optional<std::string> receiveIfThere(size_t source, int tag) = 0;

  /// Collectives span all ranks, until this makes them span those that give the same number.
  virtual void joinGroup(int number) = 0;
  /// From the group's lowest rank.
  virtual void broadcast(Bytes bytes) = 0;
  /// Each buffer has an equal part for each rank of the group, a multiple of 8 bytes long.
  virtual void allGather(std::span<const Bytes> buffers) = 0;
  /// Sums F32 values in place.
  virtual void allReduce(std::span<const Bytes> buffers) = 0;
};

} // namespace neb
