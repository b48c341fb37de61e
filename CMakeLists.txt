cmake_minimum_required(VERSION 3.25)
project(Nebula VERSION 0.1.0 LANGUAGES C CXX)

option(NEBULA_BUILD_TESTS "Build the tests" ON)

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)

foreach(folder support ir passes runtime frontends/onnx frontends/job backends bundle
               tools/neb-opt tools/neb-translate tools/neb-compile tools/neb-run frontends/python)
  if(EXISTS ${PROJECT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()

if(NEBULA_BUILD_TESTS)
  enable_testing()
  add_subdirectory(test)
endif()
