set(LLVM_TARGET_DEFINITIONS Passes.td)
tablegen(MLIR Passes.h.inc -gen-pass-decls -name Simplify EXTRA_INCLUDES ${MLIR_INCLUDE_DIRS})
add_public_tablegen_target(NebSimplifyGenerated)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
neb_library(NebSimplify MLIR SOURCES ${sources} LINK NebIR NebSemantics)
add_dependencies(NebSimplify NebSimplifyGenerated)
