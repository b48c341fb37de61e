// The collectives of a cloud's replicas, from card to card.
#pragma once

#include "backends/cuda/runtime/Gpu.h"

namespace neb::cuda {

Result<std::unique_ptr<Collectives>> joinByNccl(std::shared_ptr<Gpu> gpu,
                                                const ReplicaGroup &group);

} // namespace neb::cuda
