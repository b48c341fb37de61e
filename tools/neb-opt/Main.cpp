// Runs passes on textual IR.

#include "ir/Ops.h"
#include "passes/Pipeline.h"

#include <llvm/Support/CommandLine.h>
#include <mlir/Tools/mlir-opt/MlirOptMain.h>

static constexpr const char *kOverview = R"(Nebula's optimizer

Examples:
  neb-translate --job job.toml | neb-opt --neb-pipeline
  neb-translate model.onnx | neb-opt --neb-simplify --neb-raise
)";

int main(int argc, char **argv) {
  mlir::DialectRegistry registry;
  registry.insert<neb::NebDialect>();
  neb::registerPasses();

  llvm::cl::SetVersionPrinter(
      [](llvm::raw_ostream &out) { out << "neb-opt " NEBULA_VERSION "\n"; });
  return mlir::asMainReturnCode(mlir::MlirOptMain(argc, argv, kOverview, registry));
}
