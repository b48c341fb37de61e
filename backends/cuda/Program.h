// The agreement between the two halves of the CUDA backend. Program.proto holds the rest of it.
#pragma once

#include "backends/cuda/Program.pb.h"
#include "backends/cuda/Tuning.h"

#include <cstdint>

namespace neb::cuda {

/// Each version only adds to the one before, so the runtime runs them all.
constexpr uint32_t kProgramVersion = 2;
constexpr const char *kProgramFile = "program.pb";
constexpr const char *kPtxFile = "kernels.ptx";

/// Where each part of the device's one allocation starts.
struct Arena {
  /// cuBLAS demands this of its workspace.
  static constexpr uint64_t kAlignment = 256;

  explicit Arena(const format::Program &program)
      : constants(after(diverged, sizeof(int32_t))),
        scratch(after(constants, program.constants().size())),
        workspace(after(scratch, program.scratch_bytes())),
        blas(after(workspace, program.workspace_bytes())), bytes(blas + kBlasBytes) {}

  uint64_t diverged = 0;
  uint64_t constants;
  uint64_t scratch;
  uint64_t workspace;
  uint64_t blas;
  uint64_t bytes;

private:
  static uint64_t after(uint64_t start, uint64_t size) {
    return start + (size + kAlignment - 1) / kAlignment * kAlignment;
  }
};

} // namespace neb::cuda
