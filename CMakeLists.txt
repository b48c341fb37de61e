cmake_minimum_required(VERSION 3.25)
project(Nebula VERSION 0.2.0 LANGUAGES NONE)

option(NEBULA_BUILD_TESTS "Build the tests" ON)

include(cmake/SystemPackages.cmake)
enable_language(C CXX)

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)

add_subdirectory(support)
add_subdirectory(ir)
add_subdirectory(passes)
add_subdirectory(runtime)
add_subdirectory(frontends/onnx)
add_subdirectory(frontends/job)
add_subdirectory(backends)
add_subdirectory(machine)
add_subdirectory(bundle)
add_subdirectory(driver)
add_subdirectory(tools/neb-opt)
add_subdirectory(tools/neb-translate)
add_subdirectory(tools/neb-compile)
add_subdirectory(tools/neb-run)
add_subdirectory(frontends/python)

if(NEBULA_BUILD_TESTS)
  enable_testing()
  add_subdirectory(test)
else()
  # `neb-run --self-test` runs these cases.
  add_subdirectory(test/conformance)
endif()

include(cmake/Install.cmake)
