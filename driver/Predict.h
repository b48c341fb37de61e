// Predicts the step of a finished program, of any kind of job, by simulating its stages.
#pragma once

#include "ir/Ops.h"

namespace neb {

struct StepPrediction {
  double seconds = 0;
  /// The part of it that each replica of each device computes for.
  llvm::StringMap<double> busySeconds;
  /// From one cloud to another.
  std::map<std::pair<llvm::StringRef, llvm::StringRef>, double> wireBytes;
};

/// The seconds of one evaluation, given each data set's number of rows for it.
double predictEvaluation(mlir::ModuleOp module, llvm::ArrayRef<int64_t> rows);

/// The mean over the first steps, with the codecs that those have.
StepPrediction predictStep(mlir::ModuleOp module);

} // namespace neb
