// Searches the routes, cuts, batchings, codecs and windows for the fastest step that fits.
#pragma once

#include "passes/plan/Chain.h"
#include "passes/plan/Terms.h"

namespace neb::plan {

class Planner {
public:
  struct Plan {
    Candidate candidate;
    Outcome outcome;
  };

  /// `routes` and `batchings` must outlive the planner and its plans. Ties go to their first.
  Planner(Estimator &estimator, std::vector<CandidateRoute> &routes,
          llvm::ArrayRef<Batching> batchings, ScheduleOp pins);

  Plan choose();

  /// These note what `chosen` would cost with one thing changed, as `neb.alternative` ops.
  void compareBatchings(const Plan &chosen);
  void compareOthers(const Plan &chosen);

private:
  Plan estimate(Candidate candidate);
  /// With cuts of its own.
  Plan balance(Candidate candidate);
  /// Moves single cuts to nearby narrow points for as long as that helps.
  Plan refine(Plan plan);
  /// `start` under each batching that is worth a closer look, the best first.
  std::vector<Plan> rankBatchings(const Candidate &start);
  Plan relaxCodecs(std::vector<Plan> leaders);
  Plan narrowWindows(Plan plan);

  /// The codecs that a link may take, mildest first.
  llvm::SmallVector<CodecPair> codecsFor(int link) const;
  Candidate firstCandidate() const;
  llvm::SmallVector<Cuts> nearbyCuts(const Candidate &candidate, size_t cut) const;
  void compareCuts(const Plan &chosen);
  /// `otherwise` is why an alternative of this topic can be faster without a fault of its own.
  void note(llvm::StringRef topic, const std::string &choice, const Plan &other, const Plan &chosen,
            llvm::StringRef otherwise = "it is a near tie");

  Estimator &estimator;
  Chain chain;
  std::vector<CandidateRoute> &routes;
  llvm::ArrayRef<Batching> batchings;
  ScheduleOp pins;
  std::vector<Plan> otherRoutes, otherBatchings;
};

} // namespace neb::plan
