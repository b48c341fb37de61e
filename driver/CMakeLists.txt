file(GLOB sources CONFIGURE_DEPENDS *.cpp)
neb_library(NebDriver MLIR SOURCES ${sources}
  LINK NebBackendCompilers NebBundle NebCheckpoint NebEngine NebHostSpeed NebJobModule NebOnnx
       NebOnnxExport NebPasses)
