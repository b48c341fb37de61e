// The random values of a new weight, made where they are needed. They are bit for bit those of
// frontends/python/nebula/models/draws.py, which a cloud without Python cannot run.
#pragma once

#include "support/Files.h"

#include <array>
#include <optional>
#include <vector>

namespace neb {

struct Draw {
  bool isNormal = false;
  /// A uniform distribution's bounds. Or a normal one's mean and deviation, and perhaps the bounds
  /// outside which a value is drawn again.
  std::vector<double> parameters;
  /// The state and the increment of a PCG64 generator, each with its high half first.
  std::array<uint64_t, 4> generator = {};
  /// It holds zeros in place of its values, as an embedding's row for padding does.
  std::optional<int64_t> zeroRow;

  /// Whether it is one that `streamDraw` takes, and is sure to finish.
  bool isValid() const;
};

/// Gives `sink` a matrix of f32, in pieces of `kPieceElements`.
Status streamDraw(const Draw &draw, int64_t rows, int64_t columns, const ByteSink &sink);

} // namespace neb
