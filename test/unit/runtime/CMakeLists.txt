file(GLOB sources CONFIGURE_DEPENDS *.cpp)
neb_test(RuntimeTests SOURCES ${sources} LINK NebHost NebProbe NebToyJob)
