file(GLOB sources CONFIGURE_DEPENDS *.cpp)
neb_library(NebProbe SOURCES ${sources} LINK NebHost)
