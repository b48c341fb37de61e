find_path(ASIO_INCLUDE_DIR asio.hpp REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
neb_library(NebNet SOURCES ${sources} LINK NebFormat NebLog OpenSSL::SSL Threads::Threads)
target_include_directories(NebNet SYSTEM PRIVATE ${ASIO_INCLUDE_DIR})
