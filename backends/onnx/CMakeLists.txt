find_package(ONNX REQUIRED CONFIG)

neb_library(NebOnnxExport MLIR SOURCES Arithmetic.cpp Export.cpp Graph.cpp Translator.cpp
  LINK NebIR NebSemantics)
target_link_libraries(NebOnnxExport PRIVATE onnx_proto)
