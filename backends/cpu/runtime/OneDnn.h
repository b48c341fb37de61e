// The only door to oneDNN. It works on the calling thread, and starts no other.
#pragma once

#include "backends/cpu/runtime/Matrix.h"

#include <memory>

namespace neb::cpu {

/// For factors of f32, and a `c` whose rows are contiguous. Returns false if oneDNN could not
/// allocate its packing buffers.
[[nodiscard]] bool multiplyByOneDnn(const Product &product);

/// Whether this processor multiplies bf16 by instructions of its own. Where it does not, oneDNN
/// either refuses bf16 or takes longer over it than over f32.
bool hasBf16Instructions();

/// oneDNN's matmul primitives, each made when its shape is first seen. One thread uses them.
class Primitives {
public:
  Primitives();
  ~Primitives();

  /// For factors of one type, an `alpha` of one, and a `c` whose rows are contiguous. Returns
  /// false, and leaves `c` as it was, if oneDNN has no fast primitive for the product.
  [[nodiscard]] bool multiply(const Product &product);

private:
  struct State;
  std::unique_ptr<State> state;
};

} // namespace neb::cpu
