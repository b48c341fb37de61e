// The collectives of a device that has none of its own.
#pragma once

#include "runtime/cluster/Mpi.h"
#include "runtime/device/Device.h"

namespace neb {

/// `mpi` has joined the group of the device's replicas.
std::unique_ptr<Collectives> collectThroughMpi(Mpi &mpi, Device &device, const DeviceGroup &group);

} // namespace neb
