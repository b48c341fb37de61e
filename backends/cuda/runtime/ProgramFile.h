#pragma once

#include "backends/cuda/Program.h"
#include "support/Error.h"

#include <filesystem>

namespace neb::cuda {

/// Refuses a program whose commands name a kernel, a tensor or a form that it lacks.
Result<format::Program> readProgram(const std::filesystem::path &path);

} // namespace neb::cuda
