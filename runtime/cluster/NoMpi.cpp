#include "runtime/cluster/Mpi.h"

namespace neb {

Result<std::unique_ptr<Mpi>> Mpi::start() {
  return systemFailure("this neb-run was built without MPI, which devices and replicas need; "
                       "install Open MPI's headers (libopenmpi-dev) and build it again");
}

} // namespace neb
