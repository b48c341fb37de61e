neb_library(NebTranslate MLIR SOURCES Translate.cpp LINK NebOpenJob)

neb_tool(neb-translate SOURCES Main.cpp LINK NebTranslate CLI11::CLI11)
target_compile_options(neb-translate PRIVATE -O0)
