#include "backends/onnx/Export.h"
#include "driver/Diagnostics.h"
#include "driver/Translate.h"
#include "ir/Builder.h"
#include "support/Codec.h"
#include "support/Files.h"

#include <llvm/Support/MemoryBuffer.h>
#include <mlir/IR/Verifier.h>
#include <mlir/Parser/Parser.h>
#include <mlir/Support/FileUtilities.h>

using namespace mlir;

namespace neb {

/// A name from the IR must not lead out of the folder.
static std::string asFileName(StringRef name) {
  std::string plain = name.str();
  llvm::replace(plain, '/', '_');
  return plain.empty() || plain.front() == '.' ? "_" + plain : plain;
}

/// Release 0.1 called a device `neb.cloud`, and had links and `neb.*` attributes of other types.
/// None of that bears on a stage's arithmetic. Its `neb.quantize` had `bits` in place of a step.
static OwningOpRef<ModuleOp> parseStages(std::string text, MLIRContext &context, StringRef name) {
  constexpr StringLiteral kOldDevice = "\n  neb.cloud @";
  bool isOld = false;
  for (size_t at = 0; (at = text.find(kOldDevice, at)) != std::string::npos; isOld = true)
    text.replace(at, kOldDevice.size(), "\n  neb.device @");
  auto module =
      parseSourceString<ModuleOp>(text, ParserConfig(&context, /*verifyAfterParse=*/!isOld), name);
  if (!module || !isOld)
    return module;
  module->walk([](Operation *op) {
    if (auto bits = op->getAttrOfType<IntegerAttr>("bits"); bits && isa<QuantizeOp>(op)) {
      OpBuilder ops(op);
      Builder b(ops, op->getLoc());
      op->insertOperands(1, b.splat({}, ops.getF32Type(), quantizerStep(int(bits.getInt()))));
    }
    isa<LinkOp>(op) ? op->erase() : op->setDiscardableAttrs(ArrayRef<NamedAttribute>());
  });
  return succeeded(verify(*module)) ? std::move(module) : nullptr;
}

Status exportStages(const std::filesystem::path &file, const std::filesystem::path &folder) {
  if (file.extension() == ".onnx" || file.extension() == ".toml")
    return badInput("{}: --to-onnx takes stages as IR, such as a bundle's stages.mlir",
                    file.string());
  std::string fault;
  std::unique_ptr<llvm::MemoryBuffer> text = openInputFile(file.string(), &fault);
  if (!text)
    return badInput("{}", fault);
  MLIRContext context;
  context.loadDialect<NebDialect>();
  Diagnostics diagnostics(context);
  auto module = parseStages(text->getBuffer().str(), context, file.string());
  NEB_TRY(diagnostics.check(success(static_cast<bool>(module))));

  int stages = 0;
  for (GraphOp graph : module->getOps<GraphOp>()) {
    for (StageOp stage : graph.getOps<StageOp>()) {
      ++stages;
      NEB_ASSIGN(std::vector<std::string> models, onnx_export::exportStage(stage));
      std::filesystem::path own = folder / asFileName(graph.getName());
      NEB_TRY(createFolder(own));
      for (auto [part, model] : llvm::enumerate(models)) {
        std::filesystem::path path =
            own / fmt::format("{}{}.onnx", asFileName(stage.getName()),
                              part == 0 ? "" : fmt::format(".after_svd{}", part));
        NEB_TRY(writeFile(path, model));
        fmt::print("{}\n", path.string());
      }
    }
  }
  if (stages == 0)
    return badInput("{} has no stages; run it through neb-opt --neb-pipeline first", file.string());
  return {};
}

} // namespace neb
