# Each target is a libFuzzer program, which only the `asan` preset can link.
if(NOT NEBULA_SANITIZERS MATCHES fuzzer)
  return()
endif()
find_package(ONNX REQUIRED CONFIG)

neb_library(NebFuzzDriver SOURCES Driver.cpp Mutator.cpp LINK NebFixtures protobuf::libprotobuf)
neb_library(NebLoneCloud SOURCES LoneCloud.cpp LINK NebToyJob)
target_compile_options(NebFuzzDriver PRIVATE -O0 -fno-sanitize=all)
target_compile_options(NebLoneCloud PRIVATE -O0)
add_custom_target(Fuzzers)

# neb_fuzzer(NAME [MLIR] LINK ...) builds NAMEFuzzer.cpp.
function(neb_fuzzer name)
  set(target ${name}Fuzzer)
  neb_tool(${target} SOURCES ${target}.cpp ${ARGN})
  if(NOT "MLIR" IN_LIST ARGN)
    target_compile_options(${target} PRIVATE -O0)
  endif()
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test/bin)
  add_dependencies(Fuzzers ${target})
  target_link_libraries(${target} PRIVATE NebFuzzDriver)
  target_link_options(${target} PRIVATE -fsanitize=fuzzer)
endfunction()

neb_fuzzer(Bundle LINK NebLoneCloud)
neb_fuzzer(Checkpoint LINK NebLoneCloud)
neb_fuzzer(Frame LINK NebLoneCloud NebProbe)
neb_fuzzer(Job LINK NebJob)
neb_fuzzer(Onnx MLIR LINK NebOnnx onnx)

target_compile_definitions(JobFuzzer PRIVATE NEBULA_EXAMPLES="${PROJECT_SOURCE_DIR}/examples")
target_link_options(JobFuzzer PRIVATE LINKER:--wrap=glob)

# Optimising MLIR's templates under sanitizers would take longer than the fuzzing.
target_compile_options(NebMlir INTERFACE -O0)
target_compile_definitions(NebOnnx PRIVATE FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION)
