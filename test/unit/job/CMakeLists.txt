file(GLOB sources CONFIGURE_DEPENDS *.cpp)
neb_test(JobTests SOURCES ${sources} LINK NebJob)
