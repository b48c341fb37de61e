// The chunked form is that of Yang, Kautz and Hatamizadeh (arXiv 2412.06464). Every tensor here is
// [heads, chunks, rows, columns]. Of one chunk, with C positions and the state S [D, E] before it:
//
//   g = cumsum(decay)    a = exp(g)    z = exp(g[C] - g)    G[i, j] = exp(g[i] - g[j]) for j <= i
//   L = strength (K K^T) G below the diagonal               T = (I + L)^-1
//   U = T strength (V - a K S)                              what each position writes
//   O = a Q S + ((Q K^T) G) U                               S' = a[C] S + (z K)^T U
//
// S' is linear in S, so one `matrix_scan` is all that goes from chunk to chunk.
#include "ir/DefineDelta.h"

#include <cmath>

using namespace mlir;

namespace neb {
namespace {

class Chunks {
public:
  template <typename Op>
  Chunks(Builder &b, Op op)
      : b(b), length(shapeOf(op.getQuery())[2]),
        count(std::max<int64_t>(1, llvm::divideCeil(length, kDeltaChunk))),
        size(llvm::divideCeil(length, count)), whole(shapeOf(op.getQuery())), q(cut(op.getQuery())),
        k(cut(op.getKey())), v(cut(op.getValue())), strength(cut(op.getStrength())) {
    Value g = b.create<CumsumOp>(cut(op.getDecay()), 2, false);
    Value last = b.sliceAxis(g, 2, size - 1, 1);
    a = b.unary(UnaryKind::Exp, g);
    z = b.unary(UnaryKind::Exp, b.sub(last, g));
    kept = b.unary(UnaryKind::Exp, last);
    Value apart = b.sub(g, b.transpose(g, {0, 1, 3, 2}));
    gates = b.unary(UnaryKind::Exp, b.select(where(Predicate::Ge, size), apart, -HUGE_VAL));
    similar = b.select(where(Predicate::Gt, size), b.mul(b.matmul(k, k, false, true), gates), 0);
    inverse = invert(b.mul(strength, similar));
    scores = b.mul(b.matmul(q, k, false, true), gates);
    written = b.matmul(inverse, b.mul(strength, v));
    if (count > 1)
      findStates();
  }

  Value result() {
    Value within = b.matmul(scores, written);
    return join(states ? b.add(b.mul(a, b.matmul(q, states)), within) : within);
  }

  /// dX is the gradient of X, and R = strength (V - a K S) is what T multiplies.
  SmallVector<Value, 4> gradients(Value ofResult) {
    Value dO = cut(ofResult), dU = b.matmul(scores, dO, true), dNext;
    if (states) {
      Value own = b.sub(b.matmul(b.mul(a, q), dO, true), b.matmul(erased, dU, true));
      dNext = shift(b.create<MatrixScanOp>(factors, own, /*reverse=*/true), /*later=*/false);
      dU = b.add(dU, b.mul(z, b.matmul(k, dNext)));
    }
    Value dR = b.matmul(inverse, dU, true), dV = b.mul(strength, dR);
    Value dL = b.unary(UnaryKind::Neg, b.matmul(dR, written, false, true));
    Value dKK = b.select(where(Predicate::Gt, size), b.mul(b.mul(dL, strength), gates), 0);
    Value dQK = b.mul(b.matmul(dO, written, false, true), gates);

    // A key reads what came before it, and writes for what follows. The two decay in opposite ways.
    Value dQ = b.matmul(dQK, k), reading = b.matmul(dKK, k);
    Value writing = b.add(b.matmul(dQK, q, true), b.matmul(dKK, k, true));
    Value dStrength = b.add(dot(dR, v), dot(dL, similar)), dLast;
    if (states) {
      Value recalled = b.mul(a, b.matmul(dR, states, false, true));
      Value passed = b.mul(z, b.matmul(written, dNext, false, true));
      dQ = b.add(dQ, b.mul(a, b.matmul(dO, states, false, true)));
      reading = b.sub(reading, b.mul(strength, recalled));
      writing = b.add(writing, passed);
      dStrength = b.sub(dStrength, dot(k, recalled));
      dLast = b.add(b.sum(dot(k, passed), 2), b.mul(kept, b.sum(dot(states, dNext), 2)));
    }
    Value dG = b.add(dot(q, dQ), dot(k, b.sub(reading, writing)));
    Value dDecay = b.create<CumsumOp>(dG, 2, /*reverse=*/true);
    return {join(dQ), join(b.add(reading, writing)), join(dV),
            join(dLast ? b.add(dDecay, dLast) : dDecay), join(dStrength)};
  }

private:
  /// A position of zeros changes no state.
  Value cut(Value tensor) {
    int64_t width = shapeOf(tensor)[3];
    Value padded = b.pad(tensor, {0, 0, 0, 0}, {whole[0], whole[1], count * size, width});
    return b.reshape(padded, {whole[0] * whole[1], count, size, width});
  }

  Value join(Value chunks) {
    Value padded = b.reshape(chunks, {whole[0], whole[1], count * size, shapeOf(chunks)[3]});
    return b.sliceAxis(padded, 2, 0, length);
  }

  Value dot(Value first, Value second) { return b.sum(b.mul(first, second), 3); }

  Value index(int64_t side, int64_t axis) {
    return b.iota({1, 1, side, side}, b.ops.getI32Type(), axis);
  }

  /// Compares each row of a square with each column.
  Value where(Predicate predicate, int64_t side) {
    return b.compare(predicate, index(side, 2), index(side, 3));
  }

  /// (I + lower)^-1. Diagonal blocks of twice the size follow from the inverses of their halves,
  /// which is as stable as substitution. A series of powers would not be, for keys that repeat.
  Value invert(Value lower) {
    Value differing = b.binary(BinaryKind::Xor, index(size, 2), index(size, 3));
    auto between = [&](int level) {
      Value highest = b.binary(BinaryKind::Shr, differing, level);
      return b.select(b.compare(Predicate::Eq, highest, 1), lower, 0);
    };
    Value result = b.sub(b.convert(where(Predicate::Eq, size), elementTypeOf(lower)), between(0));
    for (int level = 1; int64_t{1} << level < size; ++level)
      result = b.sub(result, b.matmul(b.matmul(result, between(level)), result));
    return result;
  }

  /// Moves each chunk on or back by one, and fills the gap with zeros.
  Value shift(Value chunks, bool later) {
    return b.pad(b.sliceAxis(chunks, 1, !later, count - 1), {0, later, 0, 0}, shapeOf(chunks));
  }

  /// U = written - erased S, so S' = (a[C] I - (z K)^T erased) S + (z K)^T written.
  void findStates() {
    erased = b.matmul(inverse, b.mul(b.mul(strength, a), k));
    Value keys = b.mul(z, k);
    factors =
        b.sub(b.select(where(Predicate::Eq, whole[3]), kept, 0), b.matmul(keys, erased, true));
    states = shift(b.create<MatrixScanOp>(factors, b.matmul(keys, written, true), false), true);
    written = b.sub(written, b.matmul(erased, states));
  }

  Builder &b;
  int64_t length, count, size;
  Shape whole;
  Value q, k, v, strength;
  Value a, z, kept, gates, similar, inverse, scores, written;
  Value erased, factors, states; ///< Null if there is only one chunk.
};

} // namespace

SmallVector<Value, 4> defineDelta(Builder &b, GatedDeltaOp op) { return {Chunks(b, op).result()}; }

SmallVector<Value, 4> defineDelta(Builder &b, GatedDeltaGradOp op) {
  return Chunks(b, op).gradients(op.getGradient());
}

} // namespace neb
