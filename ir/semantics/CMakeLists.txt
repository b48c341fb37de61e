find_package(Eigen3 REQUIRED NO_MODULE)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
neb_library(NebSemantics MLIR SOURCES ${sources} LINK NebIR)
target_link_libraries(NebSemantics PRIVATE Eigen3::Eigen)
