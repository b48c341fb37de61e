// Truncated SVD from the eigenvectors of the smaller Gram matrix, which is several times faster
// than bidiagonalising a wide matrix. Squaring halves the precision, so the work is in f64.
#include "backends/cpu/runtime/Steps.h"

#include <Eigen/Eigenvalues>

#include <algorithm>
#include <numeric>

namespace neb::cpu {
namespace {

using Strided = Eigen::Map<Eigen::MatrixXf, 0, Eigen::Stride<Eigen::Dynamic, Eigen::Dynamic>>;

Strided mapped(Matrix matrix, int64_t rows, int64_t columns) {
  return {matrix.data, rows, columns, {matrix.columnStride, matrix.rowStride}};
}

/// Keeps its memory from one matrix to the next.
class Factorizer {
public:
  /// Factors a matrix with no more rows than columns, or returns false if it is not finite.
  bool factor(const Strided &input, Strided left, float *values, Strided right) {
    // The transpose, so that each long vector is a contiguous column.
    tall = input.transpose().cast<double>();
    if (!tall.allFinite())
      return false;
    gram.setZero(input.rows(), input.rows());
    gram.selfadjointView<Eigen::Lower>().rankUpdate(tall.transpose());
    solver.compute(gram);

    // Projecting the input makes the product exact even where an eigenvalue is only noise.
    auto basis = solver.eigenvectors().rightCols(left.cols());
    projected.noalias() = tall * basis;
    norms = projected.colwise().norm();
    order.resize(left.cols());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, std::greater(), [&](int64_t i) { return norms[i]; });
    for (int64_t i = 0; i < left.cols(); ++i) {
      double norm = norms[order[i]];
      values[i] = static_cast<float>(norm);
      left.col(i) = basis.col(order[i]).cast<float>();
      right.row(i) = (projected.col(order[i]) * (norm > 0 ? 1 / norm : 0)).cast<float>();
    }
    return true;
  }

private:
  Eigen::MatrixXd tall;
  Eigen::MatrixXd gram;
  Eigen::MatrixXd projected;
  Eigen::VectorXd norms;
  Eigen::SelfAdjointEigenSolver<Eigen::MatrixXd> solver;
  std::vector<int64_t> order;
};

} // namespace

Status runSvd(const Frame &frame, const format::Svd &svd) {
  int64_t m = svd.rows(), n = svd.columns(), k = svd.rank();
  std::atomic<bool> finite = true;
  frame.pool.forEach(svd.batch(), [&](int64_t index, int) {
    thread_local Factorizer factorizer;
    Matrix input = {frame.at<float>(svd.input()) + index * m * n, n, 1};
    Matrix left = {frame.at<float>(svd.left()) + index * m * k, k, 1};
    Matrix right = {frame.at<float>(svd.right()) + index * k * n, n, 1};
    if (m > n) {
      input = input.transposed();
      left = std::exchange(right, left.transposed()).transposed();
    }
    int64_t rows = std::min(m, n), columns = std::max(m, n);
    if (!factorizer.factor(mapped(input, rows, columns), mapped(left, rows, k),
                           frame.at<float>(svd.values()) + index * k, mapped(right, k, columns)))
      finite = false;
  });
  if (!finite)
    return systemFailure("the input of `svd` is not finite, so training has diverged; lower "
                         "train.learning_rate");
  return {};
}

} // namespace neb::cpu
