// Single-threaded matrix products, each by whichever library suits its shape and type.
#pragma once

#include "backends/cpu/runtime/OneDnn.h"

#include <span>

namespace neb::cpu {

/// Each thread has its own.
class Gemm {
public:
  /// `lanes` is that of the processor's best target, and `workspace` holds `kPanelWorkspaceBytes`.
  Gemm(int lanes, std::byte *workspace) : lanes(lanes), workspace(workspace) {}

  /// Unless the product adds, `c` is not read. Returns false if oneDNN ran out of memory.
  [[nodiscard]] bool operator()(const Product &product) { return multiply({&product, 1}); }
  /// The same for products that share their `a`, and whose `b` are of one kind.
  [[nodiscard]] bool multiply(std::span<const Product> products);

  /// For sizes that follow from the data, since oneDNN would prepare for each of them anew. The
  /// rows of `c` must be contiguous.
  void multiplyAnySize(const Product &product);

  /// oneDNN's last bits depend on where a row lies in its matrix. With this set, they never do.
  bool treatsRowsAlike = false;

private:
  bool suitsOneDnn(const Product &product) const;
  bool multiplyAlone(const Product &product);

  int lanes;
  std::byte *workspace;
  Primitives primitives;
};

} // namespace neb::cpu
