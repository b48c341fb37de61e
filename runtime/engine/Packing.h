// Tensors on the wire, without loss. Integers and masks take only the bits that their range needs,
// codes only those that their frequencies need, and tokens that are all zeros next to none.
#pragma once

#include "runtime/format/Wire.pb.h"
#include "support/Error.h"
#include "support/TensorSpec.h"

#include <string>

namespace neb {

proto::Tensor pack(DType dtype, std::string bytes);

/// Fails if `tensor` is not a packing of a `spec`.
Result<std::string> unpack(const TensorSpec &spec, proto::Tensor tensor);

} // namespace neb
