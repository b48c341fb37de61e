file(GLOB sources CONFIGURE_DEPENDS *.cpp)
neb_test(ConformanceTests MLIR SOURCES ${sources} LINK NebBackendCompilers NebBackends NebReference)
target_compile_definitions(ConformanceTests PRIVATE
  NEB_CASES_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/cases")
