// What the compiler decided and what that is predicted to cost. docs/reference/formats.md lists the fields.
#pragma once

#include "bundle/Compilation.h"

#include <nlohmann/json.hpp>

namespace neb::bundle {

using Json = nlohmann::ordered_json;

/// Fails if a cloud needs more than the `memory` that the job gives it.
Result<Json> makePlan(const Compilation &compilation);

Json describeBuckets(const job::Batching &batching);

/// Sets the links, the total bytes and what each cloud receives. The graphs of `step` run once in
/// `period` steps, and the tensors of `shown` are listed.
void describeTraffic(mlir::ModuleOp module, llvm::ArrayRef<GraphOp> step,
                     llvm::ArrayRef<GraphOp> shown, int64_t period, Json &plan);

/// Sets the fields that may change without compiling again: the steps, mirrors and summary.
void updatePlan(const job::Job &job, Json &plan);

std::string printJson(const Json &plan);

/// For people: a page, and a few lines on who holds and sees what.
std::string printText(const Json &plan);
std::string printSummary(const Json &plan);

} // namespace neb::bundle
