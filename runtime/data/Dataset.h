// One split of the prepared data, as the graphs of one kind take it.
#pragma once

#include "runtime/format/Bundle.pb.h"
#include "support/Safetensors.h"

#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <vector>

namespace neb {

struct MicroBatch {
  struct Row {
    uint64_t index = 0; ///< In the file.
    uint32_t key = 0;   ///< Seeds its dropout and other draws.
    int32_t place = 0;  ///< Among the rows of its round.
  };
  uint32_t graph = 0;
  std::vector<Row> rows; ///< The real rows. The graph's other rows are fillers.
};

/// For each axis, as the graphs name it, the lengths of a batch's rows.
using RowLengths = std::map<std::string, std::vector<int64_t>>;

class Dataset {
public:
  /// Opens the split of the data set `index` that `kind` (TRAIN or EVAL) reads, and checks all of
  /// it against the bundle, which must outlive this object.
  static Result<Dataset> open(const std::filesystem::path &folder, const proto::Bundle &bundle,
                              proto::Graph::Kind kind, size_t index = 0);

  /// Sorts a batch longest first, cuts it, and gives each part the smallest bucket that fits both
  /// its rows and those `paired` with them.
  Result<std::vector<MicroBatch>> cut(std::span<const uint64_t> rows, int64_t step,
                                      const RowLengths &paired = {},
                                      proto::Survey survey = proto::NO_SURVEY) const;
  RowLengths lengthsOf(std::span<const uint64_t> rows) const;

  /// Fills `target` with the tensor `name`, cropped or padded to `spec`.
  void load(const MicroBatch &batch, std::string_view name, const TensorSpec &spec,
            std::span<std::byte> target) const;

  /// Fails if the file was written to since it was checked. Also gives back the pages read so far.
  Status refresh();

private:
  struct Bucket {
    uint32_t graph = 0;
    size_t rows = 0;
    int64_t firstStep = 0;
    proto::Survey survey = proto::NO_SURVEY;
    std::vector<int64_t> sizes; ///< For each of `measures`, the most that a row may hold.
  };

  Dataset(SafetensorsFile file, const proto::Bundle &bundle, size_t dataIndex,
          const proto::Split &split)
      : file(std::move(file)), bundle(&bundle), dataIndex(dataIndex), split(&split) {}

  /// Whether the graph takes this data set's rows.
  bool feeds(const proto::Graph &graph) const;
  /// The file's name for an input or an axis of such a graph, unless it is not the file's.
  std::optional<std::string> nameInFile(const proto::Graph &graph, const std::string &name) const;

  Status checkContents();
  Status checkInputs(proto::Graph::Kind kind) const;
  Status checkType(const std::string &name, const TensorSpec &wanted) const;
  Status checkRange(const std::string &name, int64_t least, int64_t most) const;
  Status findBuckets(proto::Graph::Kind kind);
  void addBucketLimits();
  bool holdsWholeRows(const proto::Graph &graph) const;
  Status checkLengths() const;

  /// The key of `row`, which stands at `position` of a step's batch.
  uint32_t keyOf(uint64_t row, size_t position, int64_t step) const;
  std::vector<int64_t> measure(uint64_t row) const;
  /// `needed` has a value for each of `measures`, and then for each axis of `paired`.
  const Bucket *smallestBucket(size_t rows, std::span<const int64_t> needed, int64_t step = 0,
                               const RowLengths &paired = {},
                               proto::Survey survey = proto::NO_SURVEY) const;

  SafetensorsFile file;
  const proto::Bundle *bundle;
  size_t dataIndex;
  const proto::Split *split;
  std::filesystem::file_time_type checkedVersion;
  /// The tensors that decide which buckets a row fits: first the `lengths.<axis>`, and then the
  /// inputs whose limit differs between buckets, as that of an answer's position does.
  std::vector<const TensorView *> measures;
  std::vector<std::string> axes; ///< Of the first of `measures`, as the graphs name them.
  std::vector<Bucket> buckets;   ///< The smallest first.
};

} // namespace neb
