// Runs passes on textual IR.

#include "ir/Ops.h"
#include "passes/Pipeline.h"
#include "passes/replicate/Passes.h"

#include <mlir/Tools/mlir-opt/MlirOptMain.h>

int main(int argc, char **argv) {
  mlir::DialectRegistry registry;
  registry.insert<neb::NebDialect>();
  neb::registerPasses();
  neb::registerReplicatePasses();
  return mlir::asMainReturnCode(mlir::MlirOptMain(argc, argv, "Nebula's optimizer\n", registry));
}
