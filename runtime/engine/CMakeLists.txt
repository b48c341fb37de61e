file(GLOB sources CONFIGURE_DEPENDS *.cpp)
neb_library(NebEngine SOURCES ${sources} LINK NebCheckpoint NebData NebLog)

find_library(ZSTD_LIBRARY zstd REQUIRED)
target_link_libraries(NebEngine PRIVATE ${ZSTD_LIBRARY})
