// Joins programs that were compiled apart, and of which all stream to the last.
#pragma once

#include "ir/Ops.h"

namespace neb {

struct NamedProgram {
  /// That of the model with the loss.
  llvm::StringRef name;
  mlir::ModuleOp module;
  /// The index of the data set that its graphs take.
  int64_t data = 0;
};

/// One module with the clouds, variables and updates of all, which are outlined. Each graph of a
/// producer goes on with a copy of the consumer's stages for the shapes that it streams. Links that
/// only streams use are left to the caller.
mlir::OwningOpRef<mlir::ModuleOp> linkStreams(llvm::ArrayRef<NamedProgram> producers,
                                              const NamedProgram &consumer);

/// Gives the consumer's limits to those inputs of the producer that are streamed unchanged.
void boundStreamedInputs(mlir::ModuleOp producer, mlir::ModuleOp consumer);

/// The name that a producer's graph has in that module.
inline std::string linkedNameOf(llvm::StringRef program, llvm::StringRef graph) {
  return (program + "." + graph).str();
}

} // namespace neb
