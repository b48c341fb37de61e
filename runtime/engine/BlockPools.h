// One replica's device memory for the values that pass between stages. See Program.h.
#pragma once

#include "runtime/device/Device.h"
#include "runtime/engine/Program.h"

#include <cassert>
#include <span>
#include <vector>

namespace neb {

class BlockPools {
public:
  BlockPools(std::span<Device *const> devices, const Program &program)
      : devices(devices), program(program), pools(program.pools.size()), bytes(devices.size()) {}

  /// Gives the block that was returned last, which is the likeliest to be in a cache.
  Result<DeviceAddress> take(size_t pool) {
    auto &[blocks, spare] = pools[pool];
    if (spare.empty()) {
      const PoolPlan &plan = program.pools[pool];
      assert(blocks.size() < program.mostBlocks(plan) && "`plannedTensorBytes` counts on this");
      NEB_ASSIGN(std::unique_ptr<Allocation> block, devices[plan.device]->allocate(plan.bytes));
      bytes[plan.device] += plan.bytes;
      return blocks.emplace_back(std::move(block))->address();
    }
    DeviceAddress address = spare.back();
    spare.pop_back();
    return address;
  }

  void giveBack(size_t pool, DeviceAddress address) { pools[pool].spare.push_back(address); }

  /// Pools only grow, so this is also their peak.
  size_t bytesOn(size_t device) const { return bytes[device]; }

private:
  struct Pool {
    std::vector<std::unique_ptr<Allocation>> blocks;
    std::vector<DeviceAddress> spare;
  };

  std::span<Device *const> devices;
  const Program &program;
  std::vector<Pool> pools;
  std::vector<size_t> bytes; ///< By device.
};

} // namespace neb
