# neb-translate shares this part.
neb_library(NebOpenJob MLIR SOURCES ChooseBatching.cpp Diagnostics.cpp Import.cpp OpenJob.cpp
  ThisMachine.cpp LINK NebHostSpeed NebJobModule NebOnnx NebPasses)
neb_library(NebCompileCommands MLIR SOURCES Commands.cpp Lower.cpp ModelIdentity.cpp Origin.cpp
  LINK NebOpenJob NebBundle NebCheckpoint)

neb_tool(neb-compile SOURCES Main.cpp LINK NebCompileCommands CLI11::CLI11)
target_compile_options(neb-compile PRIVATE -O0)
target_compile_definitions(neb-compile PRIVATE NEBULA_VERSION="${PROJECT_VERSION}")
