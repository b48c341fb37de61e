// The values that variables start from, and how they get to a cloud.
#pragma once

#include "bundle/Plan.h"
#include "ir/Ops.h"
#include "runtime/format/Bundle.pb.h"
#include "support/Safetensors.h"
#include "support/WeightSource.h"

#include <map>

namespace neb::bundle {

/// The variables of the job's models, each by its model's `scope` and its name there.
struct ModelValues {
  /// Null if the model holds the values itself.
  std::function<const WeightSource *(llvm::StringRef scope, llvm::StringRef name)> findSource;
  /// Gives `sink` those that it holds, in the type of the imported variable.
  std::function<Status(llvm::StringRef scope, llvm::StringRef name, const ByteSink &sink)> stream;
  /// The first values of LoRA's factors, by their names, if they are not to be drawn.
  std::shared_ptr<const SafetensorsFile> factors;
};

class InitialWeights {
public:
  /// `seed` decides the variables that start `uniform`. With `areFetched`, a bundle only names
  /// those that have a source.
  InitialWeights(ModelValues model, uint64_t seed, bool areFetched)
      : model(std::move(model)), seed(seed), areFetched(areFetched) {}

  /// Those of `variables` that do not start at zero, and of copies only the first.
  static llvm::SmallVector<VariableOp> stored(llvm::ArrayRef<VariableOp> variables);

  /// Gives `sink` something that differs if the values do. It reads no shard for that.
  Status identify(VariableOp variable, const ByteSink &sink) const;

  /// Writes those of a cloud's `variables` that its bundle holds, never with a whole one in memory,
  /// and gives the others their source in `bundle`.
  Status write(llvm::ArrayRef<VariableOp> variables, const std::filesystem::path &file,
               proto::Bundle &bundle) const;

  /// The bytes that `write` leads to. It sets no times.
  Plan::Delivery measure(llvm::ArrayRef<VariableOp> variables) const;

private:
  using Factors = std::map<FactorRole, std::vector<float>>;

  const WeightSource *sourceOf(VariableOp variable) const;
  Status stream(VariableOp variable, const ByteSink &sink) const;
  /// `convert` makes the sink for values of a given type.
  Status streamModel(llvm::StringRef scope, llvm::StringRef name,
                     llvm::function_ref<ByteSink(DType)> convert) const;
  Result<Factors> factorMatrix(VariableOp factor) const;
  Result<proto::Source> describeSource(VariableOp variable) const;

  ModelValues model;
  uint64_t seed;
  bool areFetched;
  mutable SourceReader sources;
  /// By the name of their matrix. Each is read for the plan's hash, and again for its bundle.
  mutable std::map<std::string, Factors> factored;
  mutable std::map<std::string, WeightSource> adapters; ///< Those that are drawn, by their key.
};

} // namespace neb::bundle
