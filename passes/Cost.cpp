#include "passes/Cost.h"

#include "passes/Passes.h"

#include <llvm/ADT/TypeSwitch.h>

using namespace mlir;

namespace neb {
namespace {

// One core of a current server.
constexpr double kFlopsPerSecond = 150e9;
constexpr double kBytesPerSecond = 20e9;

/// What a cloud that names no thread count is taken to have.
constexpr double kUsualThreads = 2;

/// Elementwise ops fuse, so most of their results never reach memory.
constexpr double kFusedShare = 0.15;

double productSeconds(double multiplyAdds) { return 2 * multiplyAdds / kFlopsPerSecond; }

/// Small products and the softmax between them run at about half a large product's speed.
template <typename Op>
double attentionSeconds(Op op, int products) {
  return 2 * products * productSeconds(sizeOf(op.getQuery()) * shapeOf(op.getKey())[2]);
}

double largestBytes(ValueRange values) {
  int64_t bytes = 0;
  for (Value value : values)
    bytes = std::max(bytes, bytesOf(value));
  return bytes;
}

} // namespace

double estimateMemorySeconds(double bytes) { return bytes / kBytesPerSecond; }

double speedOf(CloudOp cloud) { return cloud.getThreads() ? cloud.getThreads() : kUsualThreads; }

double estimateSeconds(StageOp stage) {
  auto cloud = stage->getParentOfType<ModuleOp>().lookupSymbol<CloudOp>(stage.getCloud());
  double seconds = 0;
  for (Operation &op : *stage.getBody())
    seconds += estimateSeconds(&op, cloud);
  return seconds;
}

double estimateThreadSeconds(Operation *op) {
  if (isView(op) || isa<ConstantOp, IotaOp, ReadOp, InputOp, OutputOp, TransferOp, YieldOp>(op))
    return 0;
  return llvm::TypeSwitch<Operation *, double>(op)
      .Case([](MatmulOp product) {
        int64_t depth = shapeOf(product.getLhs()).end()[product.getTransposeLhs() ? -2 : -1];
        return productSeconds(static_cast<double>(sizeOf(product)) * depth);
      })
      .Case([](AttentionOp attention) { return attentionSeconds(attention, 2); })
      .Case([](AttentionGradOp attention) { return attentionSeconds(attention, 5); })
      .Case([](SvdOp svd) {
        // The eigenvectors of the smaller Gram matrix, found by scalar code.
        double side = std::min(shapeOf(svd.getInput())[1], shapeOf(svd.getInput())[2]);
        return productSeconds(
            side * (2 * sizeOf(svd.getInput()) + 100 * side * side * shapeOf(svd.getInput())[0]));
      })
      .Case([](GatherOp gather) { return estimateMemorySeconds(bytesOf(gather)); })
      .Case([](ScatterOp scatter) { return estimateMemorySeconds(bytesOf(scatter.getUpdates())); })
      // It happens in place, inside the op that makes its operand.
      .Case([](AccumulateOp) { return 0.0; })
      .Default([](Operation *other) {
        double bytes =
            std::max(largestBytes(other->getOperands()), largestBytes(other->getResults()));
        bool fuses = isa<UnaryOp, BinaryOp, CompareOp, SelectOp, ConvertOp>(other);
        return estimateMemorySeconds(bytes * (fuses ? kFusedShare : 1));
      });
}

} // namespace neb
