#include "backends/onnx/Export.h"
#include "support/Files.h"
#include "tools/neb-compile/Diagnostics.h"
#include "tools/neb-translate/Translate.h"

#include <llvm/Support/MemoryBuffer.h>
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
  auto module = parseSourceString<ModuleOp>(text->getBuffer(), &context, file.string());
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
