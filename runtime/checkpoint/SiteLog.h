// sites.jsonl: which data-parallel sites took part in which steps. With it, all that a run computes
// follows from its job.
#pragma once

#include "runtime/format/BundleFile.h"

#include <map>
#include <set>

namespace neb {

/// One line. It holds for the steps after `step`, whatever earlier lines say of those.
struct SiteChange {
  int64_t step = 0;
  std::set<CloudId> away;
  std::map<CloudId, CloudId> donors; ///< Each site that took another's checkpoint of that step.
  int64_t term = 0;                  ///< Of two logs, the one whose last is greater is the newer.
};

/// What a site has agreed to, and has yet to hear that all others have. Until then it is in no log.
struct SitePromise {
  int64_t term = 0;
  bool copies = false; ///< It is to take another's checkpoint.
  bool isNew = false;  ///< It came with an empty folder, and knows nothing of the run until then.
};

class SiteLog {
public:
  /// Passes over the clouds of earlier plans.
  SiteLog(const proto::Bundle &bundle, std::string text);

  const std::string &text() const { return lines; }
  /// Those that no later line has overruled, in order.
  const std::vector<SiteChange> &changes() const { return standing; }
  int64_t term() const { return standing.empty() ? 0 : standing.back().term; }
  /// Whether the log does not say as much already.
  bool isNews(const SiteChange &change) const;
  void note(const SiteChange &change);

  /// Whether the checkpoint that `site` has of `step` is another's.
  bool isBorrowed(CloudId site, int64_t step) const;
  /// The last step that `site` took with the others, before the last line brought it back.
  int64_t lastStepOf(CloudId site) const;

private:
  void add(SiteChange change);

  const proto::Bundle &bundle;
  std::string lines;
  std::vector<SiteChange> standing;
};

} // namespace neb
