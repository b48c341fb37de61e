# How a folder declares its target. Includes are written from the repository root.

add_library(NebIncludes INTERFACE)
target_include_directories(NebIncludes INTERFACE ${PROJECT_SOURCE_DIR})
target_include_directories(NebIncludes SYSTEM INTERFACE ${PROJECT_BINARY_DIR})

add_library(NebMlir INTERFACE)
target_include_directories(NebMlir SYSTEM INTERFACE ${LLVM_INCLUDE_DIRS} ${MLIR_INCLUDE_DIRS})
target_link_libraries(NebMlir INTERFACE MLIR LLVM)

# MLIR's headers and the dialect's dominate compile time, so every target that uses them shares one precompiled
# header. The compiler's own speed rests on MLIR's library, so -O1 costs it little.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/MlirHeaders.cpp CONTENT "")
add_library(NebMlirHeaders OBJECT ${PROJECT_BINARY_DIR}/MlirHeaders.cpp)
target_link_libraries(NebMlirHeaders PRIVATE NebIncludes NebMlir)
target_compile_options(NebMlirHeaders PRIVATE -O1)
target_precompile_headers(NebMlirHeaders PRIVATE
  <mlir/Bytecode/BytecodeOpInterface.h> <mlir/IR/Builders.h> <mlir/IR/BuiltinOps.h>
  <mlir/IR/DialectImplementation.h> <mlir/IR/IRMapping.h> <mlir/IR/Matchers.h>
  <mlir/IR/PatternMatch.h> <mlir/Interfaces/InferTypeOpInterface.h>
  <mlir/Interfaces/SideEffectInterfaces.h> <mlir/Pass/Pass.h> <mlir/Pass/PassManager.h>
  <mlir/Transforms/GreedyPatternRewriteDriver.h> <llvm/ADT/MapVector.h> <llvm/ADT/TypeSwitch.h>
  <fmt/format.h> <filesystem> <map> <numeric> <set> <span> [["ir/Ops.h"]])

function(neb_configure target)
  cmake_parse_arguments(ARG "MLIR" "" "SOURCES;LINK" ${ARGN})
  target_sources(${target} PRIVATE ${ARG_SOURCES})
  target_link_libraries(${target} PUBLIC NebIncludes ${ARG_LINK})
  if(ARG_MLIR)
    target_link_libraries(${target} PUBLIC NebMlir)
    target_compile_options(${target} PRIVATE -O1)
    target_precompile_headers(${target} REUSE_FROM NebMlirHeaders)
  endif()
endfunction()

# neb_library(NAME [MLIR] SOURCES ... LINK ...); MLIR marks a target of the compiler.
function(neb_library target)
  add_library(${target} STATIC)
  neb_configure(${target} ${ARGN})
endfunction()

# neb_tool(NAME [MLIR] SOURCES ... LINK ...) leaves a command in bin/.
function(neb_tool target)
  add_executable(${target})
  neb_configure(${target} ${ARGN})
endfunction()

# neb_test(NAME [MLIR] SOURCES ... LINK ...) is a GoogleTest program that CTest runs.
function(neb_test target)
  if(NOT NEBULA_BUILD_TESTS)
    return()
  endif()
  neb_tool(${target} ${ARGN})
  target_link_libraries(${target} PRIVATE GTest::gmock_main)
  if(NOT "MLIR" IN_LIST ARGN)
    target_compile_options(${target} PRIVATE -O0)
  endif()
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test/bin)
  add_test(NAME ${target} COMMAND ${target} --gtest_brief=1)
endfunction()
