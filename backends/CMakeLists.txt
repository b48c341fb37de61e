add_subdirectory(reference)
add_subdirectory(fusion)
add_subdirectory(onnx)

# The three registries. `neb-run` links only the last, which is free of LLVM.
neb_library(NebTraits SOURCES Traits.cpp)
neb_library(NebBackendCompilers MLIR SOURCES Compilers.cpp LINK NebIR NebTraits)
neb_library(NebBackends SOURCES OpenDevice.cpp)

# The folder `name` holds Traits.cpp, and makes the libraries NebNameCompiler and NebNameRuntime.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS Backends.def)
file(STRINGS Backends.def entries REGEX "^NEB_BACKEND")
foreach(entry ${entries})
  string(REGEX MATCH "[(]((.)(.*))[)]" _ ${entry})
  set(name ${CMAKE_MATCH_1})
  string(TOUPPER ${CMAKE_MATCH_2} initial)
  set(stem Neb${initial}${CMAKE_MATCH_3})
  add_subdirectory(${name})
  target_sources(NebTraits PRIVATE ${name}/Traits.cpp)
  target_link_libraries(NebBackendCompilers PUBLIC ${stem}Compiler)
  target_link_libraries(NebBackends PUBLIC ${stem}Runtime)
endforeach()

neb_library(NebHostSpeed SOURCES HostSpeed.cpp LINK NebCpuRuntime)
