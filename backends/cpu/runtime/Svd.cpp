#include "backends/cpu/runtime/Steps.h"
#include "support/svd/TruncatedSvd.h"

namespace neb::cpu {

Status runSvd(const Frame &frame, const format::Svd &svd) {
  int64_t m = svd.rows(), n = svd.columns(), k = svd.rank();
  std::atomic<bool> finite = true;
  frame.pool.forEach(svd.batch(), [&](int64_t index, int) {
    if (!factorMatrix({m, n, k}, frame.at<float>(svd.input()) + index * m * n,
                      frame.at<float>(svd.left()) + index * m * k,
                      frame.at<float>(svd.values()) + index * k,
                      frame.at<float>(svd.right()) + index * k * n))
      finite = false;
  });
  if (!finite)
    return systemFailure("the input of `svd` is not finite, so training has diverged; lower "
                         "train.learning_rate");
  return {};
}

} // namespace neb::cpu
