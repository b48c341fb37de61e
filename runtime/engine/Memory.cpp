#include "runtime/engine/Memory.h"

#include "runtime/checkpoint/Variables.h"
#include "runtime/engine/Program.h"

namespace neb {

std::vector<size_t> plannedTensorBytes(const proto::Bundle &bundle) {
  Program program(bundle);
  std::vector<size_t> bytes = Variables(bundle, /*devices=*/{}).bytesByDevice();
  for (const PoolPlan &pool : program.pools)
    bytes[pool.device] += pool.bytes * program.mostBlocks(pool);
  return bytes;
}

} // namespace neb
