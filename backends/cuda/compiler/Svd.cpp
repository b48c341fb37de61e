// Truncated SVD from the eigenvectors of the smaller Gram matrix, in f64, since squaring halves
// the precision. cuBLAS does the products, and a block of threads rotates each Gram matrix's rows
// until they are orthogonal (one-sided Jacobi). Each row is then an eigenvector times its value.
//
// For A [side, length], the `rank` leading eigenvectors of A A^T are the rows of U^T [rank, side].
// U^T A = diag(s) V^T is [rank, length], so its rows' lengths are s and their directions V^T.
#include "backends/cuda/compiler/StepWriter.h"

namespace neb::cuda {
namespace {

/// Added to the diagonal once the trace is one. It leaves the eigenvectors alone, and keeps every
/// row long enough to have a direction, even where the input's rank is low.
constexpr double kShift = 1e-9;
/// The cosine of two rows that count as orthogonal.
constexpr double kTolerance = 1e-12;
/// Ten are usual.
constexpr int kMostSweeps = 60;

Reg add(const Reg &a, const Reg &b) { return a + b; }
Reg isFinite(const Reg &sum) { return sum < std::numeric_limits<double>::infinity(); }
Reg root(const Reg &x) { return apply(UnaryKind::Sqrt, x); }

/// Sums each of `terms(i)` over `i` below `count`, with all lanes of a warp. Addition commutes, so
/// they all get the same bits, and agree in what they decide from them.
Regs sumInWarp(Code &code, int64_t count, int sums, llvm::function_ref<Regs(Reg)> terms) {
  Regs totals = code.loop(code.thread() % kWarpSize, count, kWarpSize,
                          Regs(sums, code.constant(code.f64, 0)), [&](const Reg &i, Regs partial) {
                            for (auto [sum, term] : llvm::zip_equal(partial, terms(i)))
                              sum = sum + term;
                            return partial;
                          });
  for (Reg &total : totals)
    total = code.reduceLanes(total, kWarpSize, add);
  return totals;
}

Reg lengthOf(Code &code, const Array &vector, int64_t size) {
  return root(sumInWarp(code, size, 1, [&](const Reg &i) {
    Reg element = vector.load(i);
    return Regs{element * element};
  })[0]);
}

/// One block's work on one Gram matrix.
class Eigenvectors {
public:
  Eigenvectors(Code &code, const View &grams)
      : code(code), side(grams.shape[1]), warps(code.threads / kWarpSize),
        warp(code.thread() / kWarpSize), lane(code.thread() % kWarpSize), gram(ofBlock(grams)) {}

  Array ofBlock(const View &view) {
    return code.buffer(view.place, code.f64) +
           code.block().to(code.i64) * (view.elements() / view.shape[0]);
  }

  /// A matrix that is not finite counts as zero here, so that all loops end.
  void normalize() {
    Reg trace = sumInWarp(code, side, 1, [&](const Reg &i) { return Regs{rowOf(i).load(i)}; })[0];
    code.barrier();
    code.loop(warp, side, warps, [&](const Reg &row) {
      code.loop(lane, side, kWarpSize, [&](const Reg &i) {
        Reg scaled = select(isFinite(trace) & (trace > 0.0), rowOf(row).load(i) / trace, 0.0);
        rowOf(row).store(i, select(i == row, scaled + kShift, scaled));
      });
    });
    code.barrier();
  }

  /// A sweep is a round-robin tournament: each round pairs all rows, and a warp takes a pair.
  void orthogonalize() {
    int64_t players = roundUp(side, 2), rounds = players - 1;
    Array flags = code.shared(code.i32, warps);
    code.repeat({code.constant(code.i32, 1)}, [&](const Regs &sweep) {
      auto playRound = [&](const Reg &round, const Regs &before) {
        auto playPair = [&](const Reg &pair, const Regs &rotated) {
          Reg first = select(pair == 0, rounds, (round + pair) % rounds);
          Reg second = (round + rounds - pair) % rounds;
          return code.when(
              first < side, [&] { return Regs{rotated[0] | rotate(rowOf(first), rowOf(second))}; },
              rotated);
        };
        Regs after = code.loop(warp, players / 2, warps, before, playPair);
        code.barrier();
        return after;
      };
      Reg rotated = code.loop(0, rounds, 1, {code.constant(code.i32, 0)}, playRound)[0];
      // The rounds' barriers part the last sweep's reads from these writes.
      flags.storeIf(lane == 0, warp, rotated);
      code.barrier();
      Reg count = code.reduceLanes(flags.loadIf(lane < warps, lane), kWarpSize, add);
      return Regs{sweep[0] + 1, (count > 0) & (sweep[0] < kMostSweeps)};
    });
  }

  /// Writes the longest rows in descending order, with length one.
  void writeBasis(const View &lengthsView, const View &basisView) {
    Array lengths = ofBlock(lengthsView), basis = ofBlock(basisView);
    code.loop(warp, side, warps, [&](const Reg &row) {
      lengths.storeIf(lane == 0, row, lengthOf(code, rowOf(row), side));
    });
    code.barrier();
    code.loop(warp, side, warps, [&](const Reg &row) {
      Reg length = lengths.load(row);
      Reg place =
          sumInWarp(code, side, 1,
                    [&](const Reg &i) {
                      Reg other = lengths.load(i);
                      return Regs{
                          ((other > length) | ((other == length) & (i < row))).to(code.f64)};
                    })[0]
              .to(code.i64);
      code.when(place < basisView.shape[1], [&] {
        code.loop(lane, side, kWarpSize, [&](const Reg &i) {
          (basis + place * side).store(i, rowOf(row).load(i) / length);
        });
      });
    });
  }

private:
  Array rowOf(const Reg &row) const { return gram + row.to(code.i64) * side; }

  /// Makes two rows orthogonal, and returns one if they were not.
  Reg rotate(const Array &x, const Array &y) {
    Regs dots = sumInWarp(code, side, 3, [&](const Reg &i) {
      Reg a = x.load(i), b = y.load(i);
      return Regs{a * a, b * b, a * b};
    });
    Reg xx = dots[0], yy = dots[1], xy = dots[2];
    Reg isSkew = xy * xy > xx * yy * (kTolerance * kTolerance);
    code.when(isSkew, [&] {
      // The angle t has cot(2t) = (yy - xx) / 2xy. Of the two roots for tan(t), take the smaller.
      Reg cotangent = (yy - xx) / (xy * 2.0);
      Reg secant = root(cotangent * cotangent + 1.0);
      Reg tangent = 1.0 / select(cotangent < 0.0, cotangent - secant, cotangent + secant);
      Reg cosine = 1.0 / root(tangent * tangent + 1.0), sine = cosine * tangent;
      code.loop(lane, side, kWarpSize, [&](const Reg &i) {
        Reg a = x.load(i), b = y.load(i);
        x.store(i, cosine * a - sine * b);
        y.store(i, sine * a + cosine * b);
      });
    });
    return isSkew.to(code.i32);
  }

  Code &code;
  int64_t side;
  int warps;
  Reg warp, lane;
  Array gram;
};

/// Writes `source` times `factor`, as row `row` of matrix `matrix` of `target`.
void writeVector(Code &code, const Array &source, const Reg &factor, const View &target,
                 const Reg &matrix, const Reg &row) {
  Array vector = code.buffer(target.place, code.f32) +
                 (matrix * (target.elements() / target.shape[0]) + row * target.strides[1]);
  code.loop((code.thread() % kWarpSize).to(code.i64), target.shape[2], kWarpSize,
            [&](const Reg &i) {
              vector.store(i * target.strides[2], (source.load(i) * factor).to(code.f32));
            });
}

} // namespace

void writeSvd(StepWriter &step, const Operands &operands) {
  const View &input = operands.inputs[0], &values = operands.outputs[1];
  mlir::Type f64 = mlir::Float64Type::get(input.element.getContext());
  View wide = step.temporary(f64, input.shape);
  step.launchEach("widen", input.elements(), [&](Code &code, const Reg &i) {
    code.buffer(wide.place, f64).store(i, code.buffer(input.place, code.f32).load(i).to(f64));
  });

  // Each singular vector is a row, and the matrix has no more rows than columns.
  View shortVectors = operands.outputs[0].transposed(), longVectors = operands.outputs[2];
  if (wide.shape[1] > wide.shape[2]) {
    wide = wide.transposed();
    std::swap(shortVectors, longVectors);
  }
  int64_t batch = wide.shape[0], side = wide.shape[1], length = wide.shape[2];
  int64_t rank = values.shape[1];
  View grams = step.temporary(f64, {batch, side, side});
  View lengths = step.temporary(f64, {batch, side});
  View basis = step.temporary(f64, {batch, rank, side});
  View projected = step.temporary(f64, {batch, rank, length});

  step.multiply(wide, wide.transposed(), grams, false); // A A^T
  step.launch("check_finite", 1, kWarpSize, [&](Code &code) {
    Array elements = code.buffer(grams.place, f64);
    Reg squares = sumInWarp(code, batch * side, 1, [&](const Reg &row) {
      return Regs{elements.load(row.to(code.i64) * side + (row % side).to(code.i64))};
    })[0];
    code.buffer(Diverged(), code.i32)
        .storeIf((isFinite(squares) == false) & (code.thread() == 0), 0, 1);
  });
  auto warps = static_cast<int>(std::min<int64_t>(divideUp(side, 2), kWarpSize));
  step.launch("jacobi", batch, warps * kWarpSize, [&](Code &code) {
    Eigenvectors eigenvectors(code, grams);
    eigenvectors.normalize();
    eigenvectors.orthogonalize();
    eigenvectors.writeBasis(lengths, basis);
  });
  // Projecting the input makes the product exact even where an eigenvalue is only noise.
  step.multiply(basis, wide, projected, false); // U^T A
  step.launchEach("factors", batch * rank * kWarpSize, [&](Code &code, const Reg &thread) {
    Reg vector = thread / kWarpSize, matrix = vector / rank, row = vector % rank;
    Array projection = code.buffer(projected.place, f64) + vector * length;
    Reg value = lengthOf(code, projection, length);
    code.buffer(values.place, code.f32)
        .storeIf(thread % kWarpSize == 0, vector, value.to(code.f32));
    writeVector(code, code.buffer(basis.place, f64) + vector * side, 1.0, shortVectors, matrix,
                row);
    writeVector(code, projection, select(value > 0.0, 1.0 / value, 0.0), longVectors, matrix, row);
  });
}

} // namespace neb::cuda
