// Reads the plan off the finished program.
#pragma once

#include "driver/Import.h"

namespace neb {

/// `compiledBytes` has the devices whose code has been measured.
bundle::Plan makePlan(const bundle::Compilation &compilation, llvm::ArrayRef<Part> parts,
                      const llvm::StringMap<int64_t> &compiledBytes);

/// Adds the plan of the same clouds as a pipeline to the alternatives, or notes why there is none.
void compareWithPipeline(bundle::Plan &plan, const Result<bundle::Plan> &pipeline);

} // namespace neb
