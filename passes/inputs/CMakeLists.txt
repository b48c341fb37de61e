set(LLVM_TARGET_DEFINITIONS Passes.td)
tablegen(MLIR Passes.h.inc -gen-pass-decls -name Input EXTRA_INCLUDES ${MLIR_INCLUDE_DIRS})
add_public_tablegen_target(NebInputsGenerated)

neb_library(NebInputs MLIR SOURCES AddedPadding.cpp CheckIndices.cpp DrawMasks.cpp Ranges.cpp
  LINK NebIR NebSemantics)
add_dependencies(NebInputs NebInputsGenerated)
