// An ONNX file, opened once and imported once for each bucket.
#pragma once

#include "ir/Ops.h"
#include "support/Error.h"
#include "support/WeightSource.h"

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace neb {

/// An axis has a fixed size or a symbol. One that the file leaves blank is `<tensor>.<index>`.
struct OnnxAxis {
  std::optional<int64_t> size;
  std::string symbol;
};

/// An input or output as the file declares it. The IR computes every float type as f32.
struct OnnxPort {
  std::string name;
  DType dtype = DType::F32;
  /// Inputs always declare their axes; outputs may not, and then this is empty.
  std::vector<OnnxAxis> shape;
  /// What the values mean, such as the vocabulary of token ids; empty if the file does not say.
  std::string denotation;

  /// Whether it only says which positions are padding. A file declares that by the denotation
  /// MASK on integers or flags, or by the name that Hugging Face's models use.
  bool isMask() const {
    return (denotation == "MASK" && !isFloat(dtype)) || name.ends_with("attention_mask");
  }
};

/// An initializer that is stored outside the IR, as a `neb.variable` of the same name.
struct OnnxVariable {
  std::string name;
  /// The type in the IR, which is also that of the streamed bytes.
  TensorSpec spec;
  /// Whether it is a parameter; if not, it is a buffer.
  bool isWeight = false;
  /// Whether it starts from random values, as a new task head does, in a pretrained model.
  bool isFresh = false;
  /// The row of an embedding that gets no gradient.
  std::optional<int64_t> paddingRow;
  /// Whether it is a weight that the file holds still.
  bool isFrozen = false;
  /// Whether it belongs to the task's head, which may be new or the source's own.
  bool isHead = false;
  /// The type of its values in their file.
  DType fileType = DType::F32;
  /// Set if the model only names its values. Then `streamVariable` has none.
  std::optional<WeightSource> source;
};

/// Where the files that a model's sources name are to be found; see `Shard`.
struct CheckpointPlace {
  std::filesystem::path folder;
  std::string repository, commit;
};

/// A weight that `Identity` nodes give other names. Exporters write this both for real ties and
/// for weights that merely started equal.
struct SharedInitializer {
  std::string name;
  std::vector<std::string> aliases;
  /// Which of the two the file suggests.
  bool looksTied = false;
};

/// How many random streams a model's nodes may take.
constexpr int64_t kStreamsPerModel = int64_t{1} << 21;

struct OnnxImportOptions {
  /// The size of each symbolic axis of the inputs.
  std::map<std::string, int64_t> axisSizes;
  /// Whether `Dropout` nodes in training mode drop anything. Only if one does, or a node draws, the
  /// graph gets the input `row_keys`, with one key for each index of the first input's first axis.
  bool dropout = true;
  /// The outputs to import; all if empty. Nodes that none of them needs are skipped.
  std::vector<std::string> outputs;
  /// A multiple of `kStreamsPerModel`, so that the models of one job draw different numbers.
  int64_t firstStream = 0;
};

class OnnxModel {
public:
  /// Reads the graph and leaves the weights in their files.
  static Result<OnnxModel> open(const std::filesystem::path &path,
                                const CheckpointPlace &checkpoint = {});

  OnnxModel(OnnxModel &&) noexcept;
  OnnxModel &operator=(OnnxModel &&) noexcept;
  ~OnnxModel();

  const std::vector<OnnxPort> &inputs() const;
  const std::vector<OnnxPort> &outputs() const;
  const std::vector<OnnxVariable> &variables() const;
  /// Whether it has experts, each of which sees few of the rows, or looks at the whole batch.
  bool suitsLargeMicroBatches() const;
  /// Null if there is none of that name.
  const OnnxVariable *findVariable(llvm::StringRef name) const;

  /// The model's file, then those of its initializers' external data.
  std::vector<std::filesystem::path> files() const;

  /// The groups that are not settled yet, and count as tied. Nebula's own exports report none.
  const std::vector<SharedInitializer> &sharedInitializers() const;
  /// In each group that is not tied, makes every alias a weight of its own that starts with the
  /// same values. Call it before `declareVariables`.
  void settleSharedInitializers(llvm::function_ref<bool(const SharedInitializer &)> isTied);

  /// Adds a `neb.variable` to `module` for each of `variables()`.
  void declareVariables(mlir::ModuleOp module) const;

  /// Appends a graph to `module`, whose variables must be declared.
  Result<GraphOp> importGraph(mlir::ModuleOp module, llvm::StringRef name,
                              const OnnxImportOptions &options) const;

  /// Gives `sink` the bytes of the variable `name`, in order and in pieces of a few megabytes.
  Status streamVariable(const std::string &name, const ByteSink &sink) const;

private:
  struct Contents;
  explicit OnnxModel(std::unique_ptr<Contents> contents);

  std::unique_ptr<Contents> contents;
};

} // namespace neb
