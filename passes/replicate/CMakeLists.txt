set(LLVM_TARGET_DEFINITIONS Passes.td)
tablegen(MLIR Passes.h.inc -gen-pass-decls -name Replicate EXTRA_INCLUDES ${MLIR_INCLUDE_DIRS})
add_public_tablegen_target(NebReplicateGenerated)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
neb_library(NebReplicate MLIR SOURCES ${sources} LINK NebPasses)
add_dependencies(NebReplicate NebReplicateGenerated)
