// Conformance cases with their expected values, in a form that needs no compiler to run.
#pragma once

#include "runtime/device/Device.h"
#include "support/Safetensors.h"

namespace neb::selftest {

/// One run of a stage. Its tensors are views, into a file or the caller's memory.
struct Case {
  std::string name;
  std::vector<TensorView> arguments;
  std::vector<TensorView> variables;
  std::vector<TensorView> expectedResults;
  std::vector<TensorView> expectedVariables;
};

Status writeCases(const std::filesystem::path &path, std::span<const Case> cases);
Result<std::vector<Case>> readCases(const SafetensorsFile &file);

/// Fails unless the stage gives the expected values, stays within its tensors, leaves its arguments
/// alone, and repeats bit for bit. A float may differ by `tolerance` times the sum of its size and
/// its tensor's typical size, which counts as at most one.
Status runCase(Device &device, size_t entry, const Case &test, double tolerance);

} // namespace neb::selftest
