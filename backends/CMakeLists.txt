add_subdirectory(reference)
add_subdirectory(fusion)
add_subdirectory(cpu)
add_subdirectory(cuda)
add_subdirectory(onnx)
add_subdirectory(npu)

# The two registries. `neb-run` links only the first, which is free of LLVM.
neb_library(NebBackends SOURCES OpenDevice.cpp LINK NebCpuRuntime NebCudaRuntime NebNpuRuntime)
neb_library(NebBackendCompilers MLIR SOURCES Backends.cpp
  LINK NebCpuCompiler NebCudaCompiler NebNpuCompiler)
neb_library(NebHostSpeed SOURCES HostSpeed.cpp LINK NebCpuRuntime)
