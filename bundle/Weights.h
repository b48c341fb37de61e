// The values that variables start from.
#pragma once

#include "ir/Ops.h"
#include "support/Error.h"

#include <filesystem>
#include <functional>
#include <map>
#include <span>

namespace neb::bundle {

using ByteSink = std::function<Status(std::span<const std::byte>)>;
/// Gives `sink` the bytes of a variable of the model `scope`, piece by piece.
using ModelReader =
    std::function<Status(llvm::StringRef scope, llvm::StringRef name, const ByteSink &sink)>;

class InitialWeights {
public:
  /// `seed` decides the variables that start `uniform`.
  InitialWeights(ModelReader readModel, uint64_t seed)
      : readModel(std::move(readModel)), seed(seed) {}

  /// Whether a bundle stores the variable. The others start at zero.
  static bool isStored(VariableOp variable);

  Status stream(VariableOp variable, const ByteSink &sink) const;

  /// Writes those of `variables` that are stored, never holding a whole one in memory.
  Status write(llvm::ArrayRef<VariableOp> variables, const std::filesystem::path &file) const;

private:
  using Factors = std::map<FactorRole, std::vector<float>>;

  Result<Factors> factorMatrix(VariableOp factor) const;

  ModelReader readModel;
  uint64_t seed;
  /// By the name of their matrix. Each is read for the plan's hash, and again for its bundle.
  mutable std::map<std::string, Factors> factored;
};

} // namespace neb::bundle
