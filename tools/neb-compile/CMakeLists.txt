neb_tool(neb-compile SOURCES Main.cpp LINK NebJob CLI11::CLI11)
target_compile_options(neb-compile PRIVATE -O0)
