neb_tool(neb-translate SOURCES Main.cpp LINK NebDriver CLI11::CLI11)
target_compile_options(neb-translate PRIVATE -O0)
target_compile_definitions(neb-translate PRIVATE NEBULA_VERSION="${PROJECT_VERSION}")
