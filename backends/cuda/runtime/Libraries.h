// Loads CUDA's libraries. They stay for the life of the process, as their own threads need.
#pragma once

#include "backends/cuda/runtime/Api.h"
#include "support/Error.h"

namespace neb::cuda {

/// Also starts the driver, and refuses one older than `leastVersion` (12080 for CUDA 12.8).
Result<api::DriverFunctions> loadDriver(int leastVersion);
/// The latest cuBLAS that the driver can run.
Result<api::BlasFunctions> loadBlas(const api::DriverFunctions &driver);
Result<api::DnnFunctions> loadDnn();
Result<api::NcclFunctions> loadNccl();

/// Turns the result of a driver's function into an error that says what was being done.
Status check(const api::DriverFunctions &driver, int result, std::string_view doing);

} // namespace neb::cuda
