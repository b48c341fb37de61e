// These kernels go position by position, so they test the chunks of `DefineDelta.h`.
#include "ir/semantics/Kernels.h"

#include <cmath>

namespace neb::kernels {
namespace {

using Numbers = std::vector<double>;

/// The gated delta rule's operands. Positions are counted over all heads, and a state is [D, E].
struct Delta {
  template <typename Op>
  Delta(Op op, Frame frame)
      : length(shapeOf(op.getKey())[2]), depth(shapeOf(op.getKey())[3]),
        width(shapeOf(op.getValue())[3]), query(frame[op.getQuery()].reals),
        key(frame[op.getKey()].reals), value(frame[op.getValue()].reals),
        decay(frame[op.getDecay()].reals), strength(frame[op.getStrength()].reals) {}

  /// Calls `visit(cell, d, e)` for each cell of a state, with its row's index in a key and its
  /// column's in a value at that position.
  template <typename Visit>
  void forEachCell(int64_t position, Visit visit) const {
    for (int64_t cell = 0; cell < depth * width; ++cell)
      visit(cell, position * depth + cell / width, position * width + cell % width);
  }

  /// Takes `state` past a position, and leaves that position's `value - key S` in `missed`.
  void advance(Numbers &state, int64_t position, Numbers &missed) const {
    if (position % length == 0)
      state.assign(depth * width, 0);
    forEachCell(position, [&](int64_t cell, int64_t d, int64_t e) {
      state[cell] *= std::exp(decay[position]);
      missed[e] -= key[d] * state[cell];
    });
    forEachCell(position, [&](int64_t cell, int64_t d, int64_t e) {
      state[cell] += strength[position] * key[d] * missed[e];
    });
  }

  int64_t length, depth, width;
  const Numbers &query, &key, &value, &decay, &strength;
};

} // namespace

void run(MatrixScanOp op, Frame frame) {
  const Numbers &factors = frame[op.getFactors()].reals;
  Numbers &result = frame.result().reals = frame[op.getTerms()].reals;
  Index shape = shapeOf(op);
  int64_t count = shape[1], depth = shape[2], width = shape[3];
  bool reverse = op.getReverse();
  forEachIndex({shape[0], count, depth, depth, width}, [&](Index at, int64_t) {
    if (at[1] == 0)
      return;
    int64_t own = at[0] * count + (reverse ? count - 1 - at[1] : at[1]), row = at[2], inner = at[3];
    result[(own * depth + row) * width + at[4]] +=
        factors[own * depth * depth + (reverse ? inner * depth + row : row * depth + inner)] *
        result[((reverse ? own + 1 : own - 1) * depth + inner) * width + at[4]];
  });
}

void run(GatedDeltaOp op, Frame frame) {
  Delta in(op, frame);
  Numbers state, missed = in.value;
  for (int64_t position = 0; position < std::ssize(in.decay); ++position) {
    in.advance(state, position, missed);
    in.forEachCell(position, [&](int64_t cell, int64_t d, int64_t e) {
      frame.result().reals[e] += in.query[d] * state[cell];
    });
  }
}

void run(GatedDeltaGradOp op, Frame frame) {
  Delta in(op, frame);
  const Numbers &gradient = frame[op.getGradient()].reals;
  Numbers &dQuery = frame.result(0).reals, &dKey = frame.result(1).reals;
  Numbers &dValue = frame.result(2).reals, state, dState, missed = in.value;
  std::vector<Numbers> states;
  for (int64_t position = 0; position < std::ssize(in.decay); ++position) {
    in.advance(state, position, missed);
    states.push_back(state);
  }
  for (int64_t position = std::ssize(states) - 1; position >= 0; --position) {
    if ((position + 1) % in.length == 0)
      dState.assign(state.size(), 0);
    double strength = in.strength[position];
    in.forEachCell(position, [&](int64_t cell, int64_t d, int64_t e) {
      dQuery[d] += gradient[e] * states[position][cell];
      dState[cell] += in.query[d] * gradient[e];
      dKey[d] += strength * missed[e] * dState[cell];
      dValue[e] += strength * in.key[d] * dState[cell];
      frame.result(4).reals[position] += in.key[d] * missed[e] * dState[cell];
    });
    in.forEachCell(position, [&](int64_t cell, int64_t d, int64_t e) {
      double decayed = states[position][cell] - strength * in.key[d] * missed[e];
      dKey[d] -= decayed * dValue[e];
      dState[cell] -= in.key[d] * dValue[e];
      frame.result(3).reals[position] += dState[cell] * decayed;
      dState[cell] *= std::exp(in.decay[position]);
    });
  }
}

} // namespace neb::kernels
