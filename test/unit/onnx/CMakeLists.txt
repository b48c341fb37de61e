# Programs that the lit and pytest suites of the importer call.
find_package(ONNX REQUIRED CONFIG)

neb_tool(onnx-from-text SOURCES FromText.cpp LINK onnx)
neb_tool(onnx-operators MLIR SOURCES OperatorPage.cpp LINK NebOnnx)
neb_tool(onnx-run MLIR SOURCES Run.cpp LINK NebOnnx NebReference NebSimplify)
set_target_properties(onnx-from-text onnx-operators onnx-run
  PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test/bin)
