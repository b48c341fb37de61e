file(GLOB sources CONFIGURE_DEPENDS *.cpp)
neb_library(NebCpuCompiler MLIR SOURCES ${sources} LINK NebCpuProgram NebFusion)
