file(GLOB sources CONFIGURE_DEPENDS *.cpp)
neb_test(CpuRuntimeTests SOURCES ${sources} LINK NebCpuRuntime)
