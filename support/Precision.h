// The arithmetic of matrix products. Weights and their updates are always fp32.
#pragma once

namespace neb {

/// `Tf32` is `Fp32` on a device that lacks it. `Int8` is for products with quantized weights, and
/// is `Tf32` on a device that has no integer ones.
enum class Precision { Fp32, Tf32, Bf16, Int8 };

} // namespace neb
