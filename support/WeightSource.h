// A weight whose starting values can be named, so that they need not be carried: they lie in a file
// of a published checkpoint, or follow from a seed. The compiler and `neb-run` both read them here.
#pragma once

#include "support/Draw.h"
#include "support/TensorSpec.h"

#include <set>
#include <variant>

namespace neb {

/// One file of a checkpoint.
struct Shard {
  std::string name;
  uint64_t bytes = 0;
  std::string sha256;
  /// The model on the Hugging Face hub that has it. Both are empty for a folder's.
  std::string repository, commit;
  /// Where it lies on this machine, if it does.
  std::filesystem::path folder;

  std::filesystem::path file() const { return folder / name; }
  bool isAtHand() const;
};

struct ShardExtent {
  Shard shard;
  uint64_t offset = 0;
  /// Of these bytes alone, if known. Only then can they be downloaded without the rest of the file.
  std::string sha256;
};

struct WeightSource {
  TensorSpec spec;
  std::variant<ShardExtent, Draw> place;

  const ShardExtent *extent() const { return std::get_if<ShardExtent>(&place); }
  /// Whether its type, names and numbers are ones that can be read.
  bool isValid() const;
  /// Equal only for equal values, wherever the files lie.
  std::string identity() const;
};

/// Reads sources, and checks each shard's digest before it takes anything from it.
class SourceReader {
public:
  /// Gives `sink` the values in the source's own type.
  Status stream(const WeightSource &source, const ByteSink &sink);

private:
  Status check(const Shard &shard);

  std::set<std::filesystem::path> checked;
};

/// Gives `sink` the tensor that starts at `offset` of a file, in pieces of `kPieceElements`.
Status streamTensor(const std::filesystem::path &file, uint64_t offset, const TensorSpec &spec,
                    const ByteSink &sink);

/// Sinks for floats of the type `from`, which pass them on in another form.
ByteSink convertInto(DType from, DType to, ByteSink sink);
/// `name` is the weight's, for the error if it is not finite.
ByteSink packInto(DType from, int bits, std::string name, ByteSink sink);

} // namespace neb
