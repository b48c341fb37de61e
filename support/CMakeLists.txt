file(GLOB sources CONFIGURE_DEPENDS *.cpp)
neb_library(NebSupport SOURCES ${sources}
  LINK fmt::fmt tl::expected nlohmann_json::nlohmann_json OpenSSL::Crypto)

add_subdirectory(svd)
