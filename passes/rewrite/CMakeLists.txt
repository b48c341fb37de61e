set(LLVM_TARGET_DEFINITIONS Passes.td)
tablegen(MLIR Passes.h.inc -gen-pass-decls -name Rewrite EXTRA_INCLUDES ${MLIR_INCLUDE_DIRS})
add_public_tablegen_target(NebRewriteGenerated)

neb_library(NebRewrite MLIR SOURCES Layers.cpp Lora.cpp LowRankSplit.cpp LINK NebIR)
add_dependencies(NebRewrite NebRewriteGenerated)
