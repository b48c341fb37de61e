set(stem ${CMAKE_CURRENT_BINARY_DIR}/Program.pb)
add_custom_command(OUTPUT ${stem}.cc ${stem}.h DEPENDS Program.proto
  COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --cpp_out ${PROJECT_BINARY_DIR}
          ${CMAKE_CURRENT_SOURCE_DIR}/Program.proto)

# What the two halves share.
neb_library(NebNpuProgram SOURCES Target.cpp ${stem}.cc ${stem}.h
  LINK NebSupport protobuf::libprotobuf)
target_compile_options(NebNpuProgram PRIVATE -O0)

file(GLOB sources CONFIGURE_DEPENDS compiler/*.cpp)
neb_library(NebNpuCompiler MLIR SOURCES ${sources} LINK NebCpuCompiler NebNpuProgram NebOnnxExport)

# OpenVINO is loaded at run time, so the build needs nothing of it.
file(GLOB sources CONFIGURE_DEPENDS runtime/*.cpp)
neb_library(NebNpuRuntime SOURCES ${sources} LINK NebCpuRuntime NebNpuProgram ${CMAKE_DL_LIBS})
