// Collectives from card to card, between a cloud's replicas or two devices of its pipeline.
#pragma once

#include "backends/cuda/runtime/Gpu.h"

namespace neb::cuda {

/// It returns once each kind of collective has run, so that none has more to load or connect.
Result<std::unique_ptr<CardCollectives>> joinByNccl(std::shared_ptr<Gpu> gpu,
                                                    const DeviceGroup &group);

} // namespace neb::cuda
