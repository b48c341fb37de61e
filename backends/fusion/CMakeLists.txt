file(GLOB sources CONFIGURE_DEPENDS *.cpp)
neb_library(NebFusion MLIR SOURCES ${sources} LINK NebIR)
