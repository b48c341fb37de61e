set(stem ${CMAKE_CURRENT_BINARY_DIR}/Program.pb)
add_custom_command(OUTPUT ${stem}.cc ${stem}.h DEPENDS Program.proto
  COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --cpp_out ${PROJECT_BINARY_DIR}
          ${CMAKE_CURRENT_SOURCE_DIR}/Program.proto)

# What the two halves share.
neb_library(NebCpuProgram SOURCES Target.cpp ${stem}.cc ${stem}.h
  LINK NebSupport protobuf::libprotobuf)

add_subdirectory(compiler)
add_subdirectory(runtime)
