// Shows MLIR's diagnostics as the plain lines that every Nebula command prints.
#pragma once

#include "support/Error.h"

#include <mlir/IR/Diagnostics.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace neb {

/// Takes a context's diagnostics for as long as it lives.
class Diagnostics : mlir::ScopedDiagnosticHandler {
public:
  explicit Diagnostics(mlir::MLIRContext &context);

  /// The first error, if `result` is a failure.
  Status check(mlir::LogicalResult result) const;

  /// Keeps a warning, once: each bucket repeats the model's faults.
  void warn(const std::string &message);
  const std::vector<std::string> &warnings() const { return kept; }

private:
  std::optional<std::string> firstError;
  std::vector<std::string> kept;
};

/// Call it once a command has succeeded, so that an error stands alone.
void printWarnings(std::span<const std::string> warnings);

} // namespace neb
