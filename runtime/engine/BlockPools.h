// One replica's device memory for the values that pass between stages. See Program.h.
#pragma once

#include "runtime/device/Device.h"
#include "runtime/engine/Program.h"

#include <span>
#include <vector>

namespace neb {

class BlockPools {
public:
  BlockPools(std::span<Device *const> devices, std::span<const PoolPlan> plans)
      : devices(devices), plans(plans), spare(plans.size()) {}

  /// Gives the block that was returned last, which is the likeliest to be in a cache.
  Result<DeviceAddress> take(size_t pool) {
    if (spare[pool].empty()) {
      NEB_ASSIGN(std::unique_ptr<Allocation> block,
                 devices[plans[pool].device]->allocate(plans[pool].bytes));
      return blocks.emplace_back(std::move(block))->address();
    }
    DeviceAddress address = spare[pool].back();
    spare[pool].pop_back();
    return address;
  }

  void giveBack(size_t pool, DeviceAddress address) { spare[pool].push_back(address); }

private:
  std::span<Device *const> devices;
  std::span<const PoolPlan> plans;
  std::vector<std::unique_ptr<Allocation>> blocks;
  std::vector<std::vector<DeviceAddress>> spare;
};

} // namespace neb
