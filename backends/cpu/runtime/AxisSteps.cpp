// The steps that must walk one axis in order: scatter, running sums and scans of matrices.
#include "backends/cpu/runtime/Steps.h"

#include <algorithm>
#include <cmath>

namespace neb::cpu {

template <typename Body>
static void withElement(format::Element element, Body body) {
  switch (element) {
  case format::ELEMENT_I8:
    return body(int8_t{});
  case format::ELEMENT_I32:
    return body(int32_t{});
  case format::ELEMENT_I64:
    return body(int64_t{});
  default:
    return body(float{});
  }
}

/// The type in which the arithmetic of `T` wraps round instead of overflowing.
template <typename T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;

template <typename T>
static T add(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) + static_cast<Wrapping<T>>(b));
}

template <typename T>
static void combineSlice(format::Scatter::Kind kind, T *target, const T *update, int64_t size) {
  auto apply = [&](auto combine) {
    std::transform(target, target + size, update, target, combine);
  };
  switch (kind) {
  case format::Scatter::ADD:
    return apply([](T a, T b) { return add(a, b); });
  case format::Scatter::MUL:
    return apply([](Wrapping<T> a, Wrapping<T> b) { return static_cast<T>(a * b); });
  // A NaN on either side passes on.
  case format::Scatter::MAX:
    return apply([](T a, T b) { return a > b || std::isnan(a) ? a : b; });
  case format::Scatter::MIN:
    return apply([](T a, T b) { return a < b || std::isnan(a) ? a : b; });
  default:
    std::copy_n(update, size, target);
  }
}

/// Combines updates [outer, count, inner] into target [outer, size, inner], at indices [count].
void runScatter(const Frame &frame, const format::Scatter &scatter) {
  const format::AxisView &view = scatter.target();
  const auto *indices = frame.at<int64_t>(scatter.indices());
  withElement(view.element(), [&]<typename T>(T) {
    frame.pool.forEach(view.outer(), [&](int64_t outer, int) {
      T *target = frame.at<T>(view.address()) + outer * view.size() * view.inner();
      const T *updates = frame.at<T>(scatter.updates()) + outer * scatter.count() * view.inner();
      for (int64_t i = 0; i < scatter.count(); ++i)
        combineSlice(scatter.kind(), target + indices[i] * view.inner(), updates + i * view.inner(),
                     view.inner());
    });
  });
}

/// In place on [outer, size, inner]: target[o, i, :] += target[o, i - 1, :], or i + 1 in reverse.
void runCumsum(const Frame &frame, const format::Cumsum &cumsum) {
  const format::AxisView &view = cumsum.target();
  int64_t step = cumsum.reverse() ? -view.inner() : view.inner();
  withElement(view.element(), [&]<typename T>(T) {
    frame.pool.forEach(view.outer(), [&](int64_t outer, int) {
      int64_t first = outer * view.size() + (cumsum.reverse() ? view.size() - 1 : 0);
      T *slice = frame.at<T>(view.address()) + first * view.inner();
      for (int64_t i = 1; i < view.size(); ++i, slice += step)
        combineSlice(format::Scatter::ADD, slice + step, slice, view.inner());
    });
  });
}

Status runMatrixScan(const Frame &frame, const format::MatrixScan &scan) {
  int64_t length = scan.batch(1), step = scan.reverse() ? -1 : 1;
  return forEachProduct(frame.pool, scan.batch(0), [&](int64_t task, int thread) {
    int64_t index = task * length + (scan.reverse() ? length - 1 : 0);
    for (int64_t done = 1; done < length; ++done, index += step) {
      Factor factor = frame.factor(scan.factors(), scan.batch(), index + step);
      if (!(*frame.threads[thread].gemm)({scan.rows(), scan.columns(), scan.rows(),
                                          scan.reverse() ? factor.transposed() : factor,
                                          frame.matrix(scan.terms(), scan.batch(), index),
                                          frame.matrix(scan.terms(), scan.batch(), index + step), 1,
                                          /*adds=*/true}))
        return false;
    }
    return true;
  });
}

} // namespace neb::cpu
