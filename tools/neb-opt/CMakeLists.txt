neb_tool(neb-opt MLIR SOURCES Main.cpp LINK NebPasses NebReplicate)
