neb_library(NebConformance MLIR SOURCES Check.cpp RandomGraphs.cpp Suite.cpp Sweeps.cpp
  LINK NebBackendCompilers NebReference NebSelfTest NebBackends)
set_source_files_properties(Suite.cpp PROPERTIES COMPILE_DEFINITIONS
  NEB_CASES_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/cases")

file(GLOB sources CONFIGURE_DEPENDS *Test.cpp)
neb_test(ConformanceTests MLIR SOURCES ${sources} LINK NebConformance)
set_source_files_properties(NpuTest.cpp PROPERTIES COMPILE_DEFINITIONS
  NEB_PYTHON_FOLDER="${PROJECT_BINARY_DIR}/python")

neb_tool(neb-write-self-test MLIR SOURCES Main.cpp LINK NebConformance)
set_target_properties(neb-write-self-test PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test/bin)

# What `neb-run --self-test` runs unless it is given another folder.
set(folder ${PROJECT_BINARY_DIR}/share/nebula/self-test)
file(GLOB cases CONFIGURE_DEPENDS cases/*.mlir)
add_custom_command(OUTPUT ${folder}.stamp DEPENDS neb-write-self-test ${cases}
  COMMAND ${CMAKE_COMMAND} -E rm -rf ${folder}
  COMMAND neb-write-self-test ${folder} cpu cuda:sm_80 npu:NPU
  COMMAND ${CMAKE_COMMAND} -E touch ${folder}.stamp)
add_custom_target(self-test ALL DEPENDS ${folder}.stamp)
