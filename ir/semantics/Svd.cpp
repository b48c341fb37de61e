#include "ir/semantics/Kernels.h"

#include <Eigen/SVD>

namespace neb::kernels {

/// input [B, rows, columns] ~ U [B, rows, rank] diag(values [B, rank]) V^T [B, rank, columns]
Status run(SvdOp op, Frame frame) {
  using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  const Tensor &input = frame[op.getInput()];
  int64_t rows = input.shape()[1], columns = input.shape()[2], rank = shapeOf(op.getValues())[1];
  int64_t side = std::max(rows, columns);
  for (int64_t batch = 0; batch < input.shape()[0]; ++batch) {
    // Zeros make the matrix square, which spares the QR step and the time it takes to compile.
    Matrix square = Matrix::Zero(side, side);
    square.topLeftCorner(rows, columns) =
        Matrix::Map(&input.reals[batch * rows * columns], rows, columns);
    if (!square.allFinite())
      return systemFailure("svd was given a matrix that is not finite");
    Eigen::JacobiSVD<Matrix, Eigen::NoQRPreconditioner> svd(square, Eigen::ComputeFullU |
                                                                        Eigen::ComputeFullV);
    Matrix::Map(&frame.result(0).reals[batch * rows * rank], rows, rank) =
        svd.matrixU().topLeftCorner(rows, rank);
    std::copy_n(svd.singularValues().data(), rank, &frame.result(1).reals[batch * rank]);
    Matrix::Map(&frame.result(2).reals[batch * rank * columns], rank, columns) =
        svd.matrixV().topLeftCorner(columns, rank).transpose();
  }
  return {};
}

} // namespace neb::kernels
