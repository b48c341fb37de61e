neb_tool(neb-run SOURCES Main.cpp LINK NebHost NebProbe NebSelfTest NebBackends NebMachine
  CLI11::CLI11)
target_compile_definitions(neb-run PRIVATE NEBULA_VERSION="${PROJECT_VERSION}")
target_compile_options(neb-run PRIVATE -O0)
