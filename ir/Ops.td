include "mlir/IR/BuiltinAttributes.td"

include "ir/CodecOps.td"
include "ir/CompositeOps.td"
include "ir/JobOps.td"
include "ir/TensorOps.td"
