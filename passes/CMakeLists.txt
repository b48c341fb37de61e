set(LLVM_TARGET_DEFINITIONS Passes.td)
tablegen(MLIR Passes.h.inc -gen-pass-decls -name Training EXTRA_INCLUDES ${MLIR_INCLUDE_DIRS})
set(LLVM_TARGET_DEFINITIONS autodiff/Differentiable.td)
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/autodiff)
tablegen(MLIR autodiff/Differentiable.h.inc -gen-op-interface-decls EXTRA_INCLUDES ${MLIR_INCLUDE_DIRS})
tablegen(MLIR autodiff/Differentiable.cpp.inc -gen-op-interface-defs EXTRA_INCLUDES ${MLIR_INCLUDE_DIRS})
add_public_tablegen_target(NebPassesGenerated)
unset(TABLEGEN_OUTPUT)

foreach(folder simplify rewrite)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()

file(GLOB sources CONFIGURE_DEPENDS
  *.cpp analysis/*.cpp autodiff/*.cpp compress/*.cpp partition/*.cpp schedule/*.cpp training/*.cpp)
neb_library(NebPasses MLIR SOURCES ${sources} LINK NebIR NebRewrite NebSemantics)
add_dependencies(NebPasses NebPassesGenerated)
