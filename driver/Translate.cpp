#include "driver/Translate.h"

#include "driver/Import.h"
#include "support/Names.h"

#include <llvm/Support/ToolOutputFile.h>
#include <mlir/IR/Verifier.h>
#include <mlir/Support/FileUtilities.h>

using namespace mlir;

namespace neb {
namespace {

/// An axis that no `--dim` names gets these sizes, which differ from each other and from 1 so
/// that the IR shows which axis is which.
constexpr int64_t kDefaultRows = 2;
constexpr int64_t kDefaultLength = 8;

Result<std::map<std::string, int64_t>> sizeAxes(const OnnxModel &model,
                                                const std::vector<std::string> &dimensions) {
  std::map<std::string, int64_t> sizes;
  for (const OnnxPort &input : model.inputs())
    for (auto [index, axis] : llvm::enumerate(input.shape))
      if (!axis.size)
        sizes.try_emplace(axis.symbol, index == 0 ? kDefaultRows : kDefaultLength);

  for (const std::string &dimension : dimensions) {
    auto [name, text] = StringRef(dimension).rsplit('=');
    int32_t size = 0;
    if (text.getAsInteger(10, size) || size < 1)
      return badInput("--dim {}: write NAME=SIZE, with a size of at least 1", dimension);
    if (!sizes.contains(name.str())) {
      auto symbols = llvm::to_vector_of<std::string>(llvm::make_first_range(sizes));
      return badInput("--dim {}: the model's inputs have no symbolic axis \"{}\"{}", dimension,
                      name.str(), suggestNearest(name, symbols));
    }
    sizes[name.str()] = size;
  }
  return sizes;
}

Status print(ModuleOp module, const PrintOptions &printing) {
  std::string fault;
  std::unique_ptr<llvm::ToolOutputFile> file = openOutputFile(printing.output, &fault);
  if (!file)
    return badInput("{}", fault);
  module.print(file->os(), OpPrintingFlags().enableDebugInfo(printing.withLocations));
  file->keep();
  return {};
}

} // namespace

Status translateModel(const std::filesystem::path &file, const std::vector<std::string> &dimensions,
                      const PrintOptions &printing) {
  NEB_ASSIGN(OnnxModel model, OnnxModel::open(file));
  OnnxImportOptions options;
  NEB_ASSIGN(options.axisSizes, sizeAxes(model, dimensions));
  MLIRContext context;
  context.loadDialect<NebDialect>();
  Diagnostics diagnostics(context);
  OwningOpRef<ModuleOp> module = ModuleOp::create(UnknownLoc::get(&context));
  model.declareVariables(*module);
  NEB_TRY(model.importGraph(*module, "main", options));
  NEB_TRY(diagnostics.check(verify(*module)));
  return print(*module, printing);
}

Status translateJob(const JobOptions &options, const PrintOptions &printing) {
  NEB_ASSIGN(OpenJob source, OpenJob::open(options));
  MLIRContext context;
  Diagnostics diagnostics(context);
  NEB_ASSIGN(ImportedJob imported, importJob(context, diagnostics, source));
  printWarnings(diagnostics.warnings());
  return print(*imported.module, printing);
}

} // namespace neb
