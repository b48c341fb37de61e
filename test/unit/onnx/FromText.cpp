// Turns a model in ONNX's textual syntax into a binary one: `onnx-from-text <in.txt >out.onnx`.

#include <onnx/defs/parser.h>

#include <iostream>
#include <iterator>

int main() {
  std::string text(std::istreambuf_iterator<char>(std::cin), {});
  onnx::ModelProto model;
  if (auto status = onnx::OnnxParser::Parse(model, text.c_str()); !status.IsOK()) {
    std::cerr << status.ErrorMessage() << '\n';
    return 1;
  }
  return model.SerializeToOstream(&std::cout) ? 0 : 1;
}
