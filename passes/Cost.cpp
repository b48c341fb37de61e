#include "passes/Cost.h"

#include "ir/DefineDelta.h"

#include "ir/Widening.h"
#include "passes/Passes.h"

#include <llvm/ADT/TypeSwitch.h>

using namespace mlir;

namespace neb {
namespace {

/// In bits a second, where no link says: between clouds, and among the devices of one.
constexpr double kUnslowedBandwidth = 8e9, kInnerBandwidth = 100e9;
constexpr double kLeastLatency = 1e-4;
/// Framing and encryption, for each message.
constexpr double kMessageBytes = 64;

/// Elementwise ops fuse, so most of their results never reach memory.
constexpr double kFusedShare = 0.15;
/// With AVX2.
constexpr double kIntegerSpeedUp = 1.6;

Work productWork(Operation *product, int64_t multiplications) {
  Work work{.flops = 2.0 * multiplications, .kernels = 1};
  if (product->hasAttr(kInIntegersAttr))
    work.flops /= kIntegerSpeedUp;
  for (Value matrix :
       {product->getOperand(0), product->getOperand(1), Value(product->getResult(0))}) {
    bool isWeight = isWeightSized(matrix);
    // Activations are mostly still in the cache, and weights arrive while the arithmetic goes on.
    (isWeight ? work.weightBytes : work.bytes) += bytesOf(matrix) * (isWeight ? 0.6 : 0.25);
  }
  return work;
}

/// Small products and the softmax between them run at about half a large product's speed.
template <typename Op>
Work attentionWork(Op op, int products) {
  int64_t keys = shapeOf(op.getKey())[2];
  // A window leaves as much as the causal half of twice its length.
  if (op.getWindow() > 0)
    keys = std::min(keys, 2 * op.getWindow());
  return {.flops = 4.0 * products * sizeOf(op.getQuery()) * keys, .kernels = 1};
}

/// Its chunks' products are as small as attention's. A pass has some 40 steps.
template <typename Op>
Work deltaWork(Op op, double passes) {
  double depth = shapeOf(op.getKey())[3], width = shapeOf(op.getValue())[3];
  double chunk = std::min(kDeltaChunk, shapeOf(op.getKey())[2]);
  double each = 10 * chunk * chunk + chunk * (3 * depth + 2 * width) + 6 * depth * width;
  return Work{.flops = 4 * each * sizeOf(op.getDecay()), .kernels = 40}.times(passes);
}

SvdSize measure(SvdOp svd) {
  ArrayRef<int64_t> shape = shapeOf(svd.getInput());
  return {double(shape[0]), double(shape[1] * shape[2]), double(std::min(shape[1], shape[2]))};
}

Work passOver(double bytes) { return {.bytes = bytes, .kernels = 1}; }

Work otherWork(Operation *op) {
  int64_t bytes = 0;
  for (Value value :
       llvm::concat<Value>(ValueRange(op->getOperands()), ValueRange(op->getResults())))
    bytes = std::max(bytes, bytesOf(value));
  if (isa<UnaryOp, BinaryOp, CompareOp, SelectOp, ConvertOp>(op))
    return {.bytes = bytes * kFusedShare};
  return passOver(bytes);
}

} // namespace

Value viewedValue(Value value) {
  while (value.getDefiningOp() && isView(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

bool isWeightSized(Value value) {
  Value source = viewedValue(value);
  if (isa_and_present<ConvertOp, UnpackOp>(source.getDefiningOp()))
    source = viewedValue(source.getDefiningOp()->getOperand(0));
  while (value.hasOneUse() && isView(*value.user_begin()))
    value = value.user_begin()->getResult(0);
  return source.getDefiningOp<ReadOp>() ||
         llvm::any_of(value.getUsers(), llvm::IsaPred<AccumulateOp>);
}

Work &Work::operator+=(const Work &other) {
  flops += other.flops;
  bytes += other.bytes;
  weightBytes += other.weightBytes;
  kernels += other.kernels;
  return *this;
}

Work workOf(Operation *op) {
  if (isView(op) || isWidenedInProducts(op) ||
      isa<ConstantOp, IotaOp, ReadOp, InputOp, OutputOp, TransferOp, YieldOp>(op))
    return {};
  return llvm::TypeSwitch<Operation *, Work>(op)
      .Case([](MatmulOp product) {
        int64_t depth = shapeOf(product.getLhs()).end()[product.getTransposeLhs() ? -2 : -1];
        return productWork(product, depth * sizeOf(product));
      })
      .Case<RoutedMatmulOp, RoutedOuterOp>([](auto routed) {
        return productWork(routed, sizeOf(routed.getLhs()) * shapeOf(routed).back());
      })
      .Case([](GatedDeltaOp delta) { return deltaWork(delta, 1); })
      .Case([](GatedDeltaGradOp delta) { return deltaWork(delta, 2); })
      .Case([](SvdOp svd) { return Work{.flops = measure(svd).flops(), .kernels = 1}; })
      .Case([](AttentionOp attention) { return attentionWork(attention, 2); })
      .Case([](AttentionGradOp attention) { return attentionWork(attention, 5); })
      .Case([](GatherOp gather) { return passOver(bytesOf(gather)); })
      .Case([](ScatterOp scatter) { return passOver(bytesOf(scatter.getUpdates())); })
      // It happens in place, inside the op that makes its operand.
      .Case([](AccumulateOp) { return Work(); })
      .Default(otherWork);
}

DeviceTarget targetOf(DeviceOp device) {
  PrecisionAttr precision = device.getPrecisionAttr();
  return {device.getBackend().str(), device.getTarget().str(), device.getVariant().str(),
          precision ? precision.getValue() : Precision::Fp32, device.getThreads()};
}

Traits traitsOf(DeviceOp device) {
  // A job's reader has checked the name, so this is IR written by hand.
  if (!findBackend(device.getBackend()))
    llvm::reportFatalUsageError("there is no backend \"" + device.getBackend() + "\"");
  Traits traits = traitsOf(targetOf(device));
  traits.rates.flops *= device.getSpeed();
  traits.rates.bytes *= device.getSpeed();
  return traits;
}

double secondsFor(const Rates &rates, const Work &work) {
  return work.flops / rates.flops + (work.bytes + work.weightBytes) / rates.bytes +
         work.kernels * rates.kernelSeconds;
}

double estimateSeconds(StageOp stage) {
  auto device = stage->getParentOfType<ModuleOp>().lookupSymbol<DeviceOp>(stage.getDevice());
  Traits traits = traitsOf(device);
  Work work;
  double seconds = 0;
  for (Operation &op : *stage.getBody()) {
    if (auto svd = dyn_cast<SvdOp>(op); svd && traits.svdSeconds)
      seconds += traits.svdSeconds(measure(svd));
    else
      work += workOf(&op);
  }
  // The replicas sum the gradients of the weights that it updates, and then share those weights.
  if (stage.getSliced()) {
    SymbolTable symbols(device->getParentOp());
    for (WriteOp write : stage.getOps<WriteOp>())
      if (symbols.lookup<VariableOp>(write.getVariable()).isParameter())
        seconds += 2 * exchangeSeconds(device, device.getReplicas() * bytesOf(write.getValue()));
  }
  return secondsFor(traits.rates, work) + seconds;
}

double sendingSeconds(LinkOp link, double bytes) {

  return 8 * (bytes + kMessageBytes) /
         link.getBandwidth().value_or(link.isInner() ? kInnerBandwidth : kUnslowedBandwidth);
}

double latencyOf(LinkOp link) { return kLeastLatency + link.getRtt().value_or(0) / 2; }

double exchangeSeconds(DeviceOp device, double bytes) {
  double replicas = device.getReplicas();
  double bytesPerSecond = std::min(kInnerBandwidth / 8, traitsOf(device).rates.bytes / 4);
  return bytes * (replicas - 1) / replicas / bytesPerSecond;
}

} // namespace neb
