file(GLOB sources CONFIGURE_DEPENDS *.cpp)
neb_library(NebSupport SOURCES ${sources}
  LINK fmt::fmt tl::expected nlohmann_json::nlohmann_json OpenSSL::Crypto)
find_package(Eigen3 REQUIRED NO_MODULE)
target_link_libraries(NebSupport PRIVATE Eigen3::Eigen)
# These must give the same bits on every processor.
set_source_files_properties(Draw.cpp Packed.cpp PROPERTIES COMPILE_OPTIONS "-O2;-ffp-contract=off")

add_subdirectory(svd)
