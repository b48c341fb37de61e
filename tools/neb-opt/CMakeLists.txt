neb_tool(neb-opt MLIR SOURCES Main.cpp LINK NebPasses )
target_compile_definitions(neb-opt PRIVATE NEBULA_VERSION="${PROJECT_VERSION}")
