# Apart from NebSupport, so that nothing waits for Eigen's templates but what uses them.
neb_library(NebSvd SOURCES TruncatedSvd.cpp)
target_link_libraries(NebSvd PRIVATE Eigen3::Eigen)
target_compile_definitions(NebSvd PRIVATE EIGEN_NO_DEBUG)
