// codecs.jsonl: the bits that each link's codec took, from each step at which any changed. These
// choices depend on timing, and nothing else in a run does.
#pragma once

#include "runtime/checkpoint/StepLog.h"
#include "runtime/format/BundleFile.h"

#include <map>
#include <optional>
#include <vector>

namespace neb {

/// By the index of the link; 0 for one that does not adapt. Empty if none does.
using CodecBits = std::vector<uint32_t>;

class CodecLog {
public:
  /// Reads what the file holds of this bundle's links.
  CodecLog(const std::filesystem::path &path, const proto::Bundle &bundle);

  /// Takes in a whole record that is to be replayed. The error names a line that is not as it
  /// should be.
  Status read(const std::filesystem::path &path);
  /// All of it, for a cloud that has lost its own.
  std::string text() const;
  /// Takes that up, if this one is empty.
  void restore(const std::string &text);

  /// Before the first entry, it is what the bundle starts with.
  const CodecBits &at(int64_t step) const;
  /// That of the last entry, or -1.
  int64_t lastStep() const { return entries.empty() ? -1 : entries.rbegin()->first; }

  /// If this is news, it takes the place of all entries from `step` on.
  void note(int64_t step, const CodecBits &bits);
  Status clear();
  Status sync() { return lines.sync(); }

private:
  using Entry = std::pair<int64_t, CodecBits>;
  /// A link that the line does not name keeps its first bits, and makes `isWhole` false.
  std::optional<Entry> parse(const std::string &text, bool &isWhole) const;
  std::string print(int64_t step, const CodecBits &bits) const;

  const proto::Bundle &bundle;
  StepLog lines;
  CodecBits first;
  std::map<int64_t, CodecBits> entries;
};

/// Whether the bundle's links can take these.
bool suits(const proto::Bundle &bundle, const CodecBits &bits);

} // namespace neb
