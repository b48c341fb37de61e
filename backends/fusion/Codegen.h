// From emitted kernels to a processor's code, by LLVM.
#pragma once

#include "support/Error.h"

#include <mlir/IR/BuiltinOps.h>

#include <map>

namespace neb::fusion {

/// All in LLVM's words.
struct CodegenOptions {
  std::string triple;
  std::string processor;
  std::string features;
  std::map<std::string, std::string> functionAttributes;
  bool fusesMultiplyAdds = true;
  bool writesAssembly = false; ///< Text, in place of an object file.
};

/// Lowers `kernels` in place, and compiles them.
Result<std::string> generateCode(mlir::ModuleOp kernels, const CodegenOptions &options);

} // namespace neb::fusion
