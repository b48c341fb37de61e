// Truncated SVD from the eigenvectors of the smaller Gram matrix, which is several times faster
// than bidiagonalising a wide matrix. Squaring halves the precision, so the work is in f64.
#include "support/svd/TruncatedSvd.h"

#include <Eigen/Eigenvalues>

#include <algorithm>
#include <numeric>
#include <vector>

namespace neb {
namespace {

template <typename Matrix = Eigen::MatrixXf>
using Strided = Eigen::Map<Matrix, 0, Eigen::Stride<Eigen::Dynamic, Eigen::Dynamic>>;

/// Keeps its memory from one matrix to the next.
class Factorizer {
public:
  /// Factors a matrix with no more rows than columns, or returns false if it is not finite.
  bool factor(const Strided<const Eigen::MatrixXf> &input, Strided<> left, float *values,
              Strided<> right) {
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

bool factorMatrix(SvdSizes sizes, const float *input, float *left, float *values, float *right) {
  thread_local Factorizer factorizer;
  auto [m, n, k] = sizes;
  if (m <= n)
    return factorizer.factor({input, m, n, {1, n}}, {left, m, k, {1, k}}, values,
                             {right, k, n, {1, n}});
  // The factors of the transpose are the transposed factors, in reverse.
  return factorizer.factor({input, n, m, {n, 1}}, {right, n, k, {n, 1}}, values,
                           {left, k, m, {k, 1}});
}

} // namespace neb
