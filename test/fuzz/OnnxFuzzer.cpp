// The ONNX importer. An input is a model file. Whatever is imported must also verify.
#include "frontends/onnx/OnnxModel.h"
#include "support/Files.h"
#include "test/fuzz/Target.h"
#include "test/sim/Fixtures.h"

#include <mlir/IR/Verifier.h>
#include <onnx/defs/parser.h>

namespace neb::fuzz {
namespace {

using sim::must;

/// test_fuzzers.py adds the ONNX project's test of each operator.
constexpr const char *kModels[] = {
    R"(<ir_version: 8, opset_import: ["" : 18]>
    classifier (int64[batch, sequence] ids) => (float[batch, 2] y)
      <float[3, 2] table = {1, 2, 3, 4, 5, 6}, float[2] scale = {1, 2}, int64[1] axis = {1},
       float rate = {0.1}, bool training = {1}> {
      same = Identity(table)
      x = Gather(same, ids)
      normal = LayerNormalization(x, scale)
      dropped = Dropout(normal, rate, training)
      pooled = ReduceMean<keepdims = 0>(dropped, axis)
      wide = Gemm<transB = 1>(pooled, table)
      y = MatMul(wide, table)
    })",
    R"(<ir_version: 8, opset_import: ["" : 18, "local" : 1]>
    shapes (float[batch, 6] x) => (float[batch, 6] y)
      <int64[1] last = {-1}, int64[1] first = {0}, int64 three = {3}, int64[2] pads = {1, 1}> {
      shape = Shape(x)
      ones = ConstantOfShape(shape)
      back = Slice(ones, last, first, last, last)
      padded = Pad<mode = "reflect">(back, pads, , last)
      parts = SplitToSequence<axis = 1>(x, three)
      joined = ConcatFromSequence<axis = 1>(parts)
      total = ReduceSum(padded)
      known = Cast<to = 9>(total)
      y = If(known) <then_branch = a () => (float[batch, 6] t) { t = local.Twice(joined) },
                     else_branch = b () => (float[batch, 6] e) { e = Identity(x) }>
    }
    <domain: "local", opset_import: ["" : 18]>
    Twice (p) => (q) { q = Add(p, p) })"};

/// A context takes longer to make than a small model to import, and keeps every constant.
mlir::MLIRContext &sharedContext() {
  static std::unique_ptr<mlir::MLIRContext> context;
  static int uses = 0;
  if (uses++ % 1000 == 0) {
    context = std::make_unique<mlir::MLIRContext>(mlir::MLIRContext::Threading::DISABLED);
    context->loadDialect<NebDialect>();
  }
  return *context;
}

} // namespace

bool run(std::string_view input) {
  static const sim::ScratchFolder folder;
  must(writeFile(folder / "model.onnx", input));
  Result<OnnxModel> model = OnnxModel::open(folder / "model.onnx");
  if (!model)
    return false;
  model->settleSharedInitializers([&](const SharedInitializer &) { return input.size() % 2 == 1; });
  for (const OnnxVariable &variable : model->variables())
    std::ignore = model->streamVariable(variable.name, [](auto) { return Status(); });

  OnnxImportOptions options;
  for (const OnnxPort &port : model->inputs())
    for (auto [index, axis] : llvm::enumerate(port.shape))
      if (!axis.size)
        options.axisSizes.try_emplace(axis.symbol, index == 0 ? 2 : 4);
  mlir::OwningOpRef module = mlir::ModuleOp::create(mlir::UnknownLoc::get(&sharedContext()));
  model->declareVariables(*module);
  if (!model->importGraph(*module, "main", options))
    return false;
  if (failed(mlir::verify(*module)))
    throw std::logic_error("the importer made invalid IR");
  return true;
}

std::vector<std::string> seeds() {
  std::vector<std::string> inputs;
  for (const char *text : kModels) {
    onnx::ModelProto model;
    if (auto status = onnx::OnnxParser::Parse(model, text); !status.IsOK())
      throw std::logic_error(status.ErrorMessage());
    inputs.push_back(model.SerializeAsString());
  }
  return inputs;
}

Form form() { return {"onnx.ModelProto"}; }

} // namespace neb::fuzz
