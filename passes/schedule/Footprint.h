// The memory of one replica of a device. The planner's search and the finished stages share these
// rules, and tests hold them to what the backends and the engine allocate.
#pragma once

#include "backends/Traits.h"
#include "passes/analysis/Provenance.h"

namespace neb {

struct Footprint {
  /// Variables, messages, and the most that one stage needs while it runs.
  double fixedBytes = 0;
  /// What stages hand on to each other.
  double bytesPerMicroBatch = 0;
  /// The part of `fixedBytes` that a stage needs while it runs, which only its backend knows
  /// exactly.
  double workingBytes = 0;

  Footprint &operator+=(const Footprint &other) {
    fixedBytes += other.fixedBytes;
    bytesPerMicroBatch += other.bytesPerMicroBatch;
    return *this;
  }

  double bytesFor(int64_t inFlight) const { return fixedBytes + inFlight * bytesPerMicroBatch; }

  /// How many of `wanted` micro-batches the device's memory holds; possibly none.
  int64_t mostInFlight(DeviceOp device, int64_t wanted) const {
    if (!device.getMemory() || bytesFor(wanted) <= *device.getMemory())
      return wanted;
    return std::max(0.0, (*device.getMemory() - fixedBytes) / std::max(1.0, bytesPerMicroBatch));
  }
};

/// By device, for a module whose stages are outlined.
llvm::StringMap<Footprint> measureFootprints(mlir::ModuleOp module);

/// What a replica of `device` holds of a variable.
double residentBytes(VariableOp variable, DeviceOp device);

/// Whether `op` is cheaper to run again in each stage than to hand on.
bool isRepeatedInStages(mlir::Operation *op, const Provenance &provenance);

/// Tells `visit` how many bytes of a stage's own tensors are alive as each of its `ops` runs.
void walkWorkingBytes(llvm::ArrayRef<mlir::Operation *> ops, const Traits &traits,
                      llvm::function_ref<bool(mlir::Value)> isHandedOn,
                      llvm::function_ref<void(mlir::Operation *, double)> visit);

/// What `op` adds to that for as long as its stage runs.
double lastingBytes(mlir::Operation *op, const Traits &traits);

} // namespace neb
