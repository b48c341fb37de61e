neb_library(NebReference MLIR SOURCES Interpreter.cpp LINK NebSemantics)
