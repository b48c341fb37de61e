// codecs.jsonl: the bits that each link's codec took, from each step at which any changed. These
// choices depend on timing, and nothing else in a run does.
#pragma once

#include "runtime/checkpoint/StepLog.h"
#include "runtime/format/BundleFile.h"

#include <map>
#include <vector>

namespace neb {

/// By the index of the link; 0 for one that does not adapt. Empty if none does.
using CodecBits = std::vector<uint32_t>;

class CodecLog {
public:
  /// Reads what the file holds of this bundle's links.
  CodecLog(const std::filesystem::path &path, const proto::Bundle &bundle);

  /// Before the first entry, it is what the bundle starts with.
  const CodecBits &at(int64_t step) const;
  /// That of the last entry, or -1.
  int64_t lastStep() const { return entries.empty() ? -1 : entries.rbegin()->first; }

  /// If this is news, it takes the place of all entries from `step` on.
  void note(int64_t step, const CodecBits &bits);
  Status clear();
  Status sync() { return lines.sync(); }

private:
  const proto::Bundle &bundle;
  StepLog lines;
  CodecBits first;
  std::map<int64_t, CodecBits> entries;
};

/// Whether the bundle's links can take these.
bool suits(const proto::Bundle &bundle, const CodecBits &bits);

} // namespace neb
