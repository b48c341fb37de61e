file(GLOB sources CONFIGURE_DEPENDS *.cpp)
neb_library(NebEngine SOURCES ${sources} LINK NebCheckpoint NebData NebLog)
