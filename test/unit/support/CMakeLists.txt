file(GLOB sources CONFIGURE_DEPENDS *.cpp)
neb_test(SupportTests SOURCES ${sources} LINK NebFixtures)
