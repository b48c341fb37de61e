// What the planner is offered and what it turned down, as attributes of `neb.schedule`.
#pragma once

#include "ir/Ops.h"

namespace neb::plan {

/// The micro-batch counts to choose from. Each is a dictionary of `micro_batches`, and of two lists
/// of `f64` with an entry for each of its buckets: their `tokens` and their `shares`.
constexpr llvm::StringLiteral kBatchingsAttr = "neb.batchings";
constexpr llvm::StringLiteral kAlternativesAttr = "neb.alternatives";

/// A bucket's size, as `tokens` gives it.
inline double countTokens(int64_t rows, llvm::ArrayRef<int64_t> lengths) {
  return std::max<double>(1, rows) * std::max<double>(1, llvm::sum_of(lengths));
}

constexpr llvm::StringLiteral kFewerClouds = "fewer clouds";

struct Alternative {
  std::string topic, choice;
  /// Its step time over that of the plan.
  double slowdown = 1;
  /// The most memory that a cloud would lack.
  double missingBytes = 0;
};

/// As a job names it.
inline llvm::StringRef nameOf(ScheduleKind kind) {
  return kind == ScheduleKind::OneForwardOneBackward ? "1f1b" : stringifyEnum(kind);
}

std::vector<Alternative> readAlternatives(ScheduleOp schedule);
void addAlternatives(ScheduleOp schedule, llvm::ArrayRef<Alternative> alternatives);

} // namespace neb::plan
