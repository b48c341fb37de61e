#include "backends/cpu/compiler/Library.h"

#include "backends/fusion/Codegen.h"
#include "support/Files.h"

#include <llvm/ADT/ScopeExit.h>
#include <llvm/Config/llvm-config.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/Program.h>

namespace neb::cpu {

static Result<std::string> findLinker() {
  for (const std::string &name :
       {fmt::format("ld.lld-{}", LLVM_VERSION_MAJOR), std::string("ld.lld"), std::string("ld")})
    if (llvm::ErrorOr<std::string> path = llvm::sys::findProgramByName(name))
      return *path;
  return systemFailure("found no linker for the kernels on PATH; install lld-{}",
                       LLVM_VERSION_MAJOR);
}

Status buildLibrary(mlir::ModuleOp kernels, const Target &target,
                    const std::filesystem::path &path) {
  NEB_ASSIGN(std::string linker, findLinker());
  fusion::CodegenOptions options = {
      .triple = std::string(target.triple),
      .processor = std::string(target.processor),
      .functionAttributes = {{"prefer-vector-width", std::to_string(target.lanes * 32)}}};
  NEB_ASSIGN(std::string object, fusion::generateCode(kernels, options));
  // The linker takes each % in its output's path for a random digit, so it works elsewhere.
  llvm::SmallString<128> scratch;
  if (std::error_code error = llvm::sys::fs::createUniqueDirectory("nebula-link", scratch))
    return systemFailure("cannot make a temporary folder: {}; set TMPDIR", error.message());
  llvm::scope_exit cleanUp([&] { std::ignore = removeAll(scratch.c_str()); });
  std::string libraryPath = scratch.c_str() / path.filename(), objectPath = libraryPath + ".o";
  NEB_TRY(writeFile(objectPath, object));
  // The few functions of the C library that kernels call are found when `neb-run` loads them.
  if (llvm::sys::ExecuteAndWait(linker, {linker, "-shared", "-o", libraryPath, objectPath}) != 0)
    return systemFailure("{} could not write {}", linker, libraryPath);
  NEB_ASSIGN(std::string library, readFile(libraryPath));
  return writeFile(path, library);
}

} // namespace neb::cpu
