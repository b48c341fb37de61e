// Makes a graph report the values that left fp16's range.
//
// Hardware that saturates gives 65,504 in place of infinity, and the next op makes an ordinary
// number of that. So a graph's results do not show it, and the graph itself must look.
#pragma once

#include "ir/Ops.h"

namespace neb::npu {

/// Makes `stage` yield two more floats, in one tensor: how many of its activations overflowed, and
/// how many of its gradients. Returns false, and adds nothing, if no overflow could matter.
bool countOverflows(StageOp stage, llvm::ArrayRef<bool> areArgumentsGradients);

} // namespace neb::npu
