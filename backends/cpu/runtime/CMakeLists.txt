# Debian's CMake package for oneDNN would also demand OpenCL.
find_library(DNNL_LIBRARY dnnl REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
neb_library(NebCpuRuntime SOURCES ${sources} LINK NebCpuProgram)
target_link_libraries(NebCpuRuntime PRIVATE
  ${DNNL_LIBRARY} NebSvd Threads::Threads ${CMAKE_DL_LIBS})
# The panels are of no use unoptimised, and rely on fused multiply-adds.
set_source_files_properties(PanelGemm.cpp PROPERTIES COMPILE_OPTIONS "-O2;-ffp-contract=fast")
