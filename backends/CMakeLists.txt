add_subdirectory(reference)
add_subdirectory(fusion)
add_subdirectory(cpu)

# The two registries. `neb-run` links only the first, which is free of LLVM.
neb_library(NebBackends SOURCES OpenDevice.cpp LINK NebCpuRuntime)
neb_library(NebBackendCompilers MLIR SOURCES Backends.cpp LINK NebCpuCompiler)
neb_library(NebHostSpeed SOURCES HostSpeed.cpp LINK NebCpuRuntime)
