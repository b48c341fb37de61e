# Nothing here needs the CUDA toolkit: LLVM writes the PTX, and the runtime loads CUDA's libraries
# when a bundle asks for them.
set(stem ${CMAKE_CURRENT_BINARY_DIR}/Program.pb)
add_custom_command(OUTPUT ${stem}.cc ${stem}.h DEPENDS Program.proto
  COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --cpp_out ${PROJECT_BINARY_DIR}
          ${CMAKE_CURRENT_SOURCE_DIR}/Program.proto)
neb_library(NebCudaProgram SOURCES Arch.cpp ${stem}.cc ${stem}.h
  LINK NebSupport protobuf::libprotobuf)

file(GLOB sources CONFIGURE_DEPENDS compiler/*.cpp)
neb_library(NebCudaCompiler MLIR SOURCES ${sources} LINK NebCudaProgram NebFusion)

file(GLOB sources CONFIGURE_DEPENDS runtime/*.cpp)
neb_library(NebCudaRuntime SOURCES ${sources} LINK NebCudaProgram)
target_link_libraries(NebCudaRuntime PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
