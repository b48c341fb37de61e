// The values that variables start from.
#pragma once

#include "ir/Ops.h"
#include "support/Error.h"

#include <filesystem>
#include <functional>
#include <span>

namespace neb::bundle {

using ByteSink = std::function<Status(std::span<const std::byte>)>;
/// Gives `sink` the bytes of one of the model's own variables, piece by piece.
using ModelReader = std::function<Status(const std::string &name, const ByteSink &sink)>;

class InitialWeights {
public:
  /// `seed` decides the variables that a pass added with `neb.uniform`.
  InitialWeights(ModelReader readModel, uint64_t seed)
      : readModel(std::move(readModel)), seed(seed) {}

  /// Whether a bundle stores the variable. The others start at zero.
  static bool isStored(VariableOp variable);

  Status stream(VariableOp variable, const ByteSink &sink) const;

  /// Writes those of `variables` that are stored, never holding a whole one in memory.
  Status write(llvm::ArrayRef<VariableOp> variables, const std::filesystem::path &file) const;

private:
  ModelReader readModel;
  uint64_t seed;
};

} // namespace neb::bundle
