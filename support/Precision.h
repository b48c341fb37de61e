// The arithmetic of matrix products. Weights and their updates are always fp32.
#pragma once

namespace neb {

/// `Tf32` is `Fp32` on a device that lacks it.
enum class Precision { Fp32, Tf32, Bf16 };

} // namespace neb
