// Runs ONNX models through the importer and the reference interpreter, for test/unit/onnx/*.py.
//
// Each line of standard input is a folder with `model.onnx` and `inputs.safetensors`. The folder
// gets `imported.safetensors`, `simplified.safetensors` and `simplified.mlir`, or `refused.txt`,
// and then its name is echoed. So one process serves every test, and a crash names its case.

#include "backends/reference/Interpreter.h"
#include "frontends/onnx/OnnxModel.h"
#include "passes/simplify/Passes.h"
#include "support/Elements.h"
#include "support/Safetensors.h"

#include <mlir/IR/Verifier.h>

#include <iostream>

using namespace mlir;
using namespace neb;
namespace fs = std::filesystem;

namespace {

/// A damaged file may be a valid model of any size.
constexpr int64_t kMostElements = int64_t{1} << 24;

OnnxImportOptions describeBucket(const OnnxModel &model, const SafetensorsFile &inputs) {
  OnnxImportOptions options;
  options.dropout = inputs.find(std::string(kRowKeysInput)) != nullptr;
  for (const OnnxPort &port : model.inputs())
    if (const TensorView *view = inputs.find(port.name))
      for (auto [axis, size] : llvm::zip(port.shape, view->spec.shape))
        if (!axis.size)
          options.axisSizes[axis.symbol] = size;
  return options;
}

Result<NamedTensors> readInputs(GraphOp graph, const SafetensorsFile &file) {
  NamedTensors inputs;
  for (InputOp input : graph.getOps<InputOp>()) {
    TensorSpec spec = specOf(input.getType());
    const TensorView *view = file.find(input.getName().str());
    if (!view && input.getName() == llvm::StringRef(kRowKeysInput)) {
      inputs.emplace(input.getName(),
                     Tensor(input.getType(), std::vector<std::byte>(spec.bytes())));
      continue;
    }
    if (!view || view->spec.shape != spec.shape)
      return systemFailure("no tensor fits the input {}", input.getName().str());
    std::vector<std::byte> bytes(spec.bytes());
    convertElements(view->spec.dtype, view->bytes, spec.dtype, bytes);
    inputs.emplace(input.getName(), Tensor(input.getType(), bytes));
  }
  return inputs;
}

Result<NamedTensors> readVariables(const OnnxModel &model, ModuleOp module) {
  NamedTensors variables;
  for (VariableOp variable : module.getOps<VariableOp>()) {
    std::vector<std::byte> bytes;
    NEB_TRY(model.streamVariable(variable.getSymName().str(), [&](auto piece) {
      bytes.insert(bytes.end(), piece.begin(), piece.end());
      return Status();
    }));
    variables.emplace(variable.getSymName(), Tensor(variable.getType(), bytes));
  }
  return variables;
}

Status writeTensors(const fs::path &path, const NamedTensors &tensors) {
  std::vector<NamedSpec> specs;
  for (const auto &[name, tensor] : tensors)
    specs.push_back({name, specOf(tensor.type)});
  NEB_ASSIGN(SafetensorsWriter writer, SafetensorsWriter::create(path, specs));
  for (const auto &[name, tensor] : tensors)
    NEB_TRY(writer.append(tensor.toBytes()));
  return writer.commit();
}

Status runCase(MLIRContext &context, const fs::path &folder) {
  NEB_ASSIGN(OnnxModel model, OnnxModel::open(folder / "model.onnx"));
  NEB_ASSIGN(SafetensorsFile file, SafetensorsFile::open(folder / "inputs.safetensors"));
  OwningOpRef<ModuleOp> module = ModuleOp::create(UnknownLoc::get(&context));
  model.declareVariables(*module);
  NEB_ASSIGN(GraphOp graph, model.importGraph(*module, "main", describeBucket(model, file)));
  if (failed(verify(*module)))
    return systemFailure("the imported module is invalid");
  for (Operation &op : *graph.getBody())
    if (op.getNumResults() > 0 && sizeOf(op.getResult(0)) > kMostElements)
      return badInput("a tensor is too large to interpret");

  Interpreter interpreter;
  NEB_ASSIGN(interpreter.variables, readVariables(model, *module));
  NEB_ASSIGN(NamedTensors inputs, readInputs(graph, file));
  NEB_ASSIGN(NamedTensors imported, interpreter.run(graph, inputs));
  NEB_TRY(writeTensors(folder / "imported.safetensors", imported));

  PassManager passes(&context);
  buildSimplifyPipeline(passes);
  if (failed(passes.run(*module)))
    return systemFailure("the simplified module is invalid");
  NEB_ASSIGN(NamedTensors simplified, interpreter.run(graph, inputs));
  NEB_TRY(writeTensors(folder / "simplified.safetensors", simplified));
  std::string text;
  llvm::raw_string_ostream stream(text);
  module->print(stream, OpPrintingFlags().elideLargeElementsAttrs());
  return writeFile(folder / "simplified.mlir", text);
}

} // namespace

int main() {
  MLIRContext context(MLIRContext::Threading::DISABLED);
  context.loadDialect<NebDialect>();
  for (std::string folder; std::getline(std::cin, folder);) {
    Status status = runCase(context, folder);
    if (!status && status.error().status == ExitStatus::BadInput)
      status = writeFile(fs::path(folder) / "refused.txt", status.error().message);
    std::cout << (status ? folder : status.error().message) << '\n' << std::flush;
  }
}
