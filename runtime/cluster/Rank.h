// One process of a cloud that has several: it meets the others, and lends its device to rank 0.
#pragma once

#include "runtime/cluster/Commands.h"
#include "runtime/cluster/Mpi.h"
#include "runtime/format/Layout.h"

#include <map>

namespace neb {

/// Whether a launcher has started this process as one of several.
bool isOneOfSeveralRanks();

/// Refuses a number of ranks that is not the bundle's.
Status checkRankCount(const proto::Bundle &bundle, size_t count);

class Rank {
public:
  /// Takes the options that depend on the rank's place: its threads and its local rank.
  using Opener = std::function<Result<std::unique_ptr<Device>>(const DeviceOptions &)>;

  /// All ranks call this, and all fail alike if there are too few or too many, if their bundles or
  /// releases differ, or if one cannot open its device.
  static Result<std::unique_ptr<Rank>> join(Mpi &mpi, const proto::Bundle &bundle,
                                            const Opener &open);

  Rank(Mpi &mpi, std::unique_ptr<Device> device) : mpi(mpi), ownDevice(std::move(device)) {}

  Device &device() { return *ownDevice; }
  Reply execute(const Command &command);
  /// Executes the commands of rank 0 until it says to leave.
  void serve();

  /// Rank 0's end of `serve`.
  void send(size_t rank, Lane lane, const Command &command);
  Reply await(size_t rank, Lane lane);

private:
  void joinReplicas(const Layout &layout);
  void joinPipeline(const proto::Bundle &bundle);
  void serve(Lane lane);
  Reply allocate(size_t bytes);
  Status move(const Command &command);
  Status run(const Command &command);

  Mpi &mpi;
  std::unique_ptr<Device> ownDevice;
  std::unique_ptr<Collectives> collectives;
  /// From card to card, by the ranks of the source and the target. Each has one thread at each end.
  std::map<std::pair<size_t, size_t>, std::unique_ptr<CardCollectives>> channels;
  std::map<DeviceAddress, std::unique_ptr<Allocation>> allocations; ///< Only on `Lane::Memory`.
};

} // namespace neb
