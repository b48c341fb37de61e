foreach(folder reference fusion cpu)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()

# The two registries. `neb-run` links only the first, which is free of LLVM.
neb_library(NebBackends SOURCES OpenDevice.cpp LINK NebCpuRuntime)
