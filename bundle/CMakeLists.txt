file(GLOB sources CONFIGURE_DEPENDS *.cpp)
neb_library(NebBundle MLIR SOURCES ${sources}
  LINK NebJob NebPasses NebReplicate NebFormat NebBackendCompilers NebSvd)
