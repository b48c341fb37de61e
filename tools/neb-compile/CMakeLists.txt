neb_tool(neb-compile SOURCES Main.cpp LINK NebDriver CLI11::CLI11)
target_compile_options(neb-compile PRIVATE -O0)
target_compile_definitions(neb-compile PRIVATE NEBULA_VERSION="${PROJECT_VERSION}")
