#include "driver/Diagnostics.h"
#include "ir/Locations.h"

using namespace mlir;

namespace neb {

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
