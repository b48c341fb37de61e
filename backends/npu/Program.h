// The agreement between the two halves of the NPU backend. Program.proto holds the rest of it.
#pragma once

#include "backends/npu/Program.pb.h"

#include <fmt/core.h>

namespace neb::npu {

constexpr uint32_t kProgramVersion = 1;
constexpr const char *kProgramFile = "npu.pb";
/// The program of the parts that run on the host.
constexpr const char *kHostFolder = "host";

inline std::string graphFile(int index) { return fmt::format("graph{}.onnx", index); }

} // namespace neb::npu
