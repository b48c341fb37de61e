include "mlir/IR/BuiltinAttributes.td"

include "ir/CodecOps.td"
include "ir/CompositeOps.td"
include "ir/ProgramOps.td"
include "ir/TensorOps.td"
