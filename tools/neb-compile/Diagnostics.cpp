#include "tools/neb-compile/Diagnostics.h"

using namespace mlir;

namespace neb {
namespace {

/// `job.toml:12: ` or `node "/encoder/MatMul": `, or nothing for an unknown location.
std::string describePlace(Location location) {
  if (auto node = location->findInstanceOf<NameLoc>())
    return fmt::format("node \"{}\": ", node.getName().str());
  auto file = location->findInstanceOf<FileLineColLoc>();
  if (!file)
    return "";
  std::string name = file.getFilename().str();
  return file.getLine() == 0 ? name + ": " : fmt::format("{}:{}: ", name, file.getLine());
}

} // namespace

Diagnostics::Diagnostics(MLIRContext &context) : ScopedDiagnosticHandler(&context) {
  context.printOpOnDiagnostic(false);
  setHandler([this](Diagnostic &diagnostic) {
    std::string message = describePlace(diagnostic.getLocation()) + diagnostic.str();
    for (Diagnostic &note : diagnostic.getNotes())
      message += "; " + note.str();
    if (diagnostic.getSeverity() != DiagnosticSeverity::Error)
      warn(message);
    else if (!firstError)
      firstError = message;
  });
}

Status Diagnostics::check(LogicalResult result) const {
  if (succeeded(result))
    return {};
  return firstError ? badInput("{}", *firstError) : systemFailure("a pass failed without a reason");
}

void Diagnostics::warn(const std::string &message) {
  if (!llvm::is_contained(kept, message))
    kept.push_back(message);
}

void printWarnings(std::span<const std::string> warnings) {
  for (const std::string &message : warnings)
    fmt::print(stderr, "warning: {}\n", message);
}

} // namespace neb
