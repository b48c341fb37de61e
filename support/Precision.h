// The arithmetic of matrix products. Weights and their updates are always fp32.
#pragma once

namespace neb {

/// `Tf32` and `Int8` are `Fp32` on a device that lacks them. `Int8` is for quantized weights.
enum class Precision { Fp32, Tf32, Bf16, Int8 };

} // namespace neb
