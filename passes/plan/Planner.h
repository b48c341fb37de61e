// Searches the routes, cuts, batchings, codecs and windows for the fastest step that fits.
#pragma once

#include "passes/plan/Alternatives.h"
#include "passes/plan/Chain.h"

namespace neb::plan {

class Planner {
public:
  struct Plan {
    Candidate candidate;
    Outcome outcome;
  };

  /// `tours` and `batchings` must outlive the planner and its plans. Ties go to their first.
  Planner(Estimator &estimator, std::vector<Tour> &tours, llvm::ArrayRef<Batching> batchings,
          ScheduleOp pins);

  Plan choose();

  /// What `chosen` would cost with one thing changed.
  std::vector<Alternative> compareBatchings(const Plan &chosen);
  std::vector<Alternative> compareOthers(const Plan &chosen);

private:
  Plan estimate(Candidate candidate);
  /// With cuts of its own.
  Plan balance(Candidate candidate);
  /// Moves single cuts to nearby narrow points for as long as that helps.
  Plan refine(Plan plan);
  /// `start` under each batching that is worth a closer look, the best first.
  std::vector<Plan> rankBatchings(const Candidate &start);
  Plan relaxCodecs(std::vector<Plan> leaders);
  Plan narrowWindow(Plan plan);

  /// The codecs that a link may take, mildest first.
  llvm::SmallVector<CodecPair> codecsFor(int link) const;
  Candidate firstCandidate() const;
  llvm::SmallVector<Cuts> nearbyCuts(const Candidate &candidate, size_t cut) const;
  void compareCuts(const Plan &chosen, std::vector<Alternative> &alternatives);

  Estimator &estimator;
  Chain chain;
  std::vector<Tour> &tours;
  llvm::ArrayRef<Batching> batchings;
  ScheduleOp pins;
  std::vector<Plan> otherTours, otherBatchings;
};

} // namespace neb::plan
