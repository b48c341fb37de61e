#include "passes/Cost.h"

#include "passes/Passes.h"

#include <llvm/ADT/TypeSwitch.h>

using namespace mlir;

namespace neb {
namespace {

constexpr Rates kThread{.flops = kNominalThreadFlops, .bytes = 19e9, .kernelSeconds = 2e-6};
/// Each further thread of a CPU adds this much of the first.
constexpr double kThreadYield = 0.88;
constexpr Rates kNpu{.flops = 2e12, .bytes = 40e9, .kernelSeconds = 5e-6};

/// The dense peaks and memory bandwidths that NVIDIA states for the A100, A40, L40S, H100 and B200.
/// Desktop cards of `sm_120` count as an L40S.
struct Gpu {
  int arch;
  double fp32, tf32, bf16, bytes;
  double multiprocessors, fp64;
};
constexpr std::array<Gpu, 6> kGpus{{{80, 19.5e12, 156e12, 312e12, 1.9e12, 108, 9.7e12},
                                    {86, 37.4e12, 74.8e12, 150e12, 0.7e12, 84, 0.58e12},
                                    {89, 91.6e12, 183e12, 362e12, 0.86e12, 142, 1.4e12},
                                    {90, 67e12, 495e12, 989e12, 3.35e12, 132, 34e12},
                                    {100, 75e12, 1130e12, 2250e12, 7.7e12, 148, 37e12},
                                    {120, 91.6e12, 183e12, 362e12, 0.86e12, 142, 1.4e12}}};
/// The share of a GPU's peaks that training is taken to reach.
constexpr double kGpuYield = 0.5;
constexpr double kGpuKernelSeconds = 3e-6;

/// In bits a second, where no link says: between clouds, and among the devices of one.
constexpr double kUnslowedBandwidth = 8e9, kInnerBandwidth = 100e9;
constexpr double kLeastLatency = 1e-4;
/// Framing and encryption, for each message.
constexpr double kMessageBytes = 64;

/// Elementwise ops fuse, so most of their results never reach memory.
constexpr double kFusedShare = 0.15;

Gpu gpuOf(CloudOp cloud) {
  int arch = 90;
  if (StringRef name = cloud.getArch().value_or(""); name.consume_front("sm_"))
    std::ignore = name.consumeInteger(10, arch);
  Gpu gpu = kGpus.front();
  for (const Gpu &newer : kGpus)
    if (newer.arch <= arch)
      gpu = newer;
  return gpu;
}

Rates gpuRates(CloudOp cloud) {
  Gpu gpu = gpuOf(cloud);
  auto precision = cloud->getParentOp()->getAttrOfType<StringAttr>(kPrecisionAttr);
  double peak = !precision ? gpu.fp32 : (precision == "bf16" ? gpu.bf16 : gpu.tf32);
  return {kGpuYield * peak, kGpuYield * gpu.bytes, kGpuKernelSeconds};
}

Work productWork(MatmulOp product) {
  double depth = shapeOf(product.getLhs()).end()[product.getTransposeLhs() ? -2 : -1];
  Work work{.flops = 2 * depth * sizeOf(product), .kernels = 1};
  for (Value matrix : {Value(product.getLhs()), Value(product.getRhs()), Value(product)}) {
    bool isWeight = isWeightSized(matrix);
    // Activations are mostly still in the cache, and weights arrive while the arithmetic goes on.
    (isWeight ? work.weightBytes : work.bytes) += bytesOf(matrix) * (isWeight ? 0.6 : 0.25);
  }
  return work;
}

/// Small products and the softmax between them run at about half a large product's speed.
template <typename Op>
Work attentionWork(Op op, int products) {
  return {.flops = 4.0 * products * sizeOf(op.getQuery()) * shapeOf(op.getKey())[2], .kernels = 1};
}

/// The eigenvectors of the smaller Gram matrix, found by scalar code.
Work svdWork(SvdOp svd) {
  ArrayRef<int64_t> shape = shapeOf(svd.getInput());
  double side = std::min(shape[1], shape[2]);
  return {.flops = side * (4 * sizeOf(svd.getInput()) + 150 * side * side * shape[0]),
          .kernels = 1};
}

/// An NPU's host shares its memory, but not its speed at arithmetic. On a GPU, one multiprocessor
/// takes each matrix through some ten sweeps of Jacobi rotations, in f64.
double acceleratedSvdSeconds(SvdOp svd, CloudOp cloud) {
  if (cloud.getDevice() == "npu")
    return kThread.secondsFor(svdWork(svd));
  Gpu gpu = gpuOf(cloud);
  ArrayRef<int64_t> shape = shapeOf(svd.getInput());
  double side = std::min(shape[1], shape[2]), waves = std::ceil(shape[0] / gpu.multiprocessors);
  return waves * 60 * side * side * side / (kGpuYield * gpu.fp64 / gpu.multiprocessors);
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
  if (auto convert = source.getDefiningOp<ConvertOp>())
    source = viewedValue(convert.getInput());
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
  if (isView(op) || isa<ConstantOp, IotaOp, ReadOp, InputOp, OutputOp, TransferOp, YieldOp>(op))
    return {};
  return llvm::TypeSwitch<Operation *, Work>(op)
      .Case(productWork)
      .Case(svdWork)
      .Case([](AttentionOp attention) { return attentionWork(attention, 2); })
      .Case([](AttentionGradOp attention) { return attentionWork(attention, 5); })
      .Case([](GatherOp gather) { return passOver(bytesOf(gather)); })
      .Case([](ScatterOp scatter) { return passOver(bytesOf(scatter.getUpdates())); })
      // It happens in place, inside the op that makes its operand.
      .Case([](AccumulateOp) { return Work(); })
      .Default(otherWork);
}

double speedUpOf(int64_t threads) { return 1 + kThreadYield * (threads - 1); }

Rates Rates::of(CloudOp cloud) {
  Rates rates = kThread;
  double speed = cloud.getSpeed();
  if (cloud.getDevice() == "cuda")
    rates = gpuRates(cloud);
  else if (cloud.getDevice() == "npu")
    rates = kNpu;
  else
    speed *= speedUpOf(cloud.getThreads() ? cloud.getThreads() : kUsualThreads);
  return {rates.flops * speed, rates.bytes * speed, rates.kernelSeconds};
}

double Rates::secondsFor(const Work &work) const {
  return work.flops / flops + (work.bytes + work.weightBytes) / bytes +
         work.kernels * kernelSeconds;
}

double estimateSeconds(StageOp stage) {
  auto cloud = stage->getParentOfType<ModuleOp>().lookupSymbol<CloudOp>(stage.getCloud());
  Work work;
  double svdSeconds = 0;
  for (Operation &op : *stage.getBody()) {
    if (auto svd = dyn_cast<SvdOp>(op); svd && cloud.getDevice() != "cpu")
      svdSeconds += acceleratedSvdSeconds(svd, cloud);
    else
      work += workOf(&op);
  }
  return Rates::of(cloud).secondsFor(work) + svdSeconds;
}

double sendingSeconds(LinkOp link, double bytes) {
  bool isInner = link.getFirstAttr() == link.getSecondAttr();
  return 8 * (bytes + kMessageBytes) /
         link.getBandwidth().value_or(isInner ? kInnerBandwidth : kUnslowedBandwidth);
}

double latencyOf(LinkOp link) { return kLeastLatency + link.getRtt().value_or(0) / 2; }

double exchangeSeconds(CloudOp cloud, double bytes) {
  double replicas = cloud.getReplicas();
  double bytesPerSecond = std::min(kInnerBandwidth / 8, Rates::of(cloud).bytes / 4);
  return bytes * (replicas - 1) / replicas / bytesPerSecond;
}

} // namespace neb
