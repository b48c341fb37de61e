find_package(ONNX REQUIRED CONFIG)

file(GLOB sources CONFIGURE_DEPENDS *.cpp operators/*.cpp)
neb_library(NebOnnx MLIR SOURCES ${sources} LINK NebIR NebSemantics)
# Only the message classes: Debian's checker and shape inference stop at opset 17.
target_link_libraries(NebOnnx PRIVATE onnx_proto)
