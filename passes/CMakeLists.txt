set(LLVM_TARGET_DEFINITIONS Passes.td)
tablegen(MLIR Passes.h.inc -gen-pass-decls -name Training EXTRA_INCLUDES ${MLIR_INCLUDE_DIRS})
set(LLVM_TARGET_DEFINITIONS autodiff/Differentiable.td)
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/autodiff)
tablegen(MLIR autodiff/Differentiable.h.inc -gen-op-interface-decls EXTRA_INCLUDES ${MLIR_INCLUDE_DIRS})
tablegen(MLIR autodiff/Differentiable.cpp.inc -gen-op-interface-defs EXTRA_INCLUDES ${MLIR_INCLUDE_DIRS})
add_public_tablegen_target(NebPassesGenerated)
unset(TABLEGEN_OUTPUT)

add_subdirectory(simplify)

file(GLOB sources CONFIGURE_DEPENDS
  *.cpp analysis/*.cpp autodiff/*.cpp compress/*.cpp inputs/*.cpp link/*.cpp loss/*.cpp partition/*.cpp
  plan/*.cpp precision/*.cpp replicate/*.cpp rewrite/*.cpp schedule/*.cpp training/*.cpp)
# The runtime's simulator links this one too, so it stands without MLIR.
list(REMOVE_ITEM sources ${CMAKE_CURRENT_SOURCE_DIR}/plan/Simulation.cpp)
neb_library(NebSimulation SOURCES plan/Simulation.cpp)
neb_library(NebPasses MLIR SOURCES ${sources}
  LINK NebIR NebSemantics NebSimplify NebSimulation NebTraits)
add_dependencies(NebPasses NebPassesGenerated)
