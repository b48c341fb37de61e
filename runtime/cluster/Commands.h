// What rank 0 asks of a rank. Both ends run one build, which the ranks check when they meet.
#pragma once

#include "runtime/engine/Cluster.h"

#include <array>

namespace neb {

/// A rank executes one command at a time on each lane, so a long stage holds up neither a
/// checkpoint nor a reduction. A lane's number is its MPI tag.
enum class Lane { Stages, Memory, Collectives };
constexpr std::array kLanes = {Lane::Stages, Lane::Memory, Lane::Collectives};

/// The tags of tensors between rank 0 and a device, of those between two devices, and of
/// `Watchdog`.
enum Tag { kHostTensorTag = kLanes.size(), kDeviceTensorTag, kWatchTag };

enum class Opcode : uint64_t {
  Allocate, ///< `numbers[0]` bytes. The reply is their address.
  Free,
  Send, ///< The tensors, to rank `numbers[0]` with the tag `numbers[1]`.
  Receive,
  Run, ///< Entry `numbers[0]`, with `numbers[1]` arguments, `numbers[2]` results, then variables.
  AllReduce,
  AllGather,
  Measure, ///< The reply is the peak of the rank's memory, or 0.
  MeasureScratch,
  Leave,
};

struct Command {
  struct Head {
    Opcode opcode = Opcode::Leave;
    std::array<uint64_t, 3> numbers{};
  };

  Head head;
  Ranges tensors;
};

using Reply = Result<uint64_t>;

} // namespace neb
