// Terms that the planner shares with those who ask it and read its answer.
#pragma once

#include "ir/Ops.h"

namespace neb::plan {

/// A bucket's size, as `neb.batching` gives it.
inline double countTokens(int64_t rows, llvm::ArrayRef<int64_t> lengths) {
  return std::max<double>(1, rows) * std::max<double>(1, llvm::sum_of(lengths));
}

/// The topic of the alternatives that leave out a cloud.
constexpr llvm::StringLiteral kFewerClouds = "fewer clouds";

/// As a job names it.
inline llvm::StringRef nameOf(ScheduleKind kind) {
  return kind == ScheduleKind::OneForwardOneBackward ? "1f1b" : stringifyEnum(kind);
}

} // namespace neb::plan
