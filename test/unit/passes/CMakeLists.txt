file(GLOB sources CONFIGURE_DEPENDS *.cpp)
neb_test(PassTests MLIR SOURCES ${sources} LINK NebPasses NebReference)
