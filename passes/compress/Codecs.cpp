#include "passes/compress/Codecs.h"

#include "mlir/IR/Matchers.h"
#include "passes/Placement.h"

#include <cmath>

using namespace mlir;

namespace neb {
namespace {

constexpr int64_t kLargestBlock = 32, kSmallestBlock = 4;

/// A narrower tensor has no redundancy to spare.
constexpr int64_t kNarrowWidth = 16;

/// What packing leaves of a scale, and takes off a code: rotated values are near to normal, so
/// the outer codes are rare.
constexpr double kScaleBits = 7, kBitsSavedByPacking = 0.4;

constexpr CodecPair pairOf(NumberFormat forward, NumberFormat backward) {
  return {{.format = forward}, {.format = backward}};
}

/// Whether no matrix product lies between `tensor` and the loss: it holds logits, or their
/// gradient. An error there is not averaged over a token's values.
bool bordersLoss(Value tensor) {
  Operation *source = tensor.getDefiningOp();
  Phase phase = placeOf(source).phase;
  llvm::SetVector<Operation *> reached;
  // A head in chunks runs beside its gradient, so the way on leads into its segment's backward
  // pass.
  auto reachUsers = [&](Operation *op) {
    for (Operation *user : op->getUsers())
      if (placeOf(user).phase == Phase::Forward ||
          (placeOf(user).segment == placeOf(op).segment && !isa<TransferOp>(user)))
        reached.insert(user);
  };
  if (phase == Phase::Forward)
    reachUsers(source);
  else
    reached.insert(source);
  for (size_t i = 0; i < reached.size(); ++i) { // NOLINT(modernize-loop-convert): it grows.
    Operation *op = reached[i];
    if (isa<MatmulOp, RoutedMatmulOp, AttentionOp, AttentionGradOp>(op))
      return false;
    if (phase == Phase::Forward)
      reachUsers(op);
    else
      for (Value operand : op->getOperands())
        if (placeOf(operand).phase == phase)
          reached.insert(operand.getDefiningOp());
  }
  return true;
}

/// Whether `tensor` stands for whole sequences by one position each, as a classifier's input does.
bool summarisesSequence(Value tensor) {
  auto graph = cast<GraphOp>(tensor.getParentBlock()->getParentOp());
  return sizeOf(tensor) == static_cast<int64_t>(graph.getRows()) * shapeOf(tensor).back() &&
         !graph.getOps<AttentionOp>().empty();
}

double bitsPerBlock(NumberFormat format, int64_t size) {
  return size * (bitsOf(format) - kBitsSavedByPacking) + kScaleBits;
}

double bitsPerToken(NumberFormat format, int64_t width) {
  if (!isQuantized(format))
    return width * bitsOf(format);
  int64_t size = blockSizeFor(width);
  return llvm::divideCeil(width, size) * bitsPerBlock(format, size);
}

/// The entropy of a mask with this share set, for each element.
double bitsPerFlag(double share) {
  return share >= 1 ? 0 : -share * std::log2(share) - (1 - share) * std::log2(1 - share);
}

} // namespace

SmallVector<CodecPair> safeCodecs() {
  auto ladder = llvm::map_to_vector(
      kAdaptiveBits, [](int bits) { return pairOf(formatWithBits(bits), formatWithBits(bits)); });
  // Not fp16, which would clip the activations of T5 and of many models that trained in bf16.
  ladder.insert(ladder.begin() + 1, pairOf(NumberFormat::Bf16, NumberFormat::Bf16));
  return ladder;
}

std::set<int64_t> phaseStepsOf(ModuleOp module) {
  std::set<int64_t> steps;
  for (LinkOp link : module.getOps<LinkOp>())
    for (CodecsAttr codecs : link.getAllCodecs())
      steps.insert(codecs.getFromStep());
  steps.erase(0);
  return steps;
}

void settleCodecs(LinkOp link, function_ref<Codec(Phase, int64_t)> choose) {
  link.setAllCodecs(llvm::map_to_vector(link.getAllCodecs(), [&](CodecsAttr open) {
    int64_t step = open.getFromStep();
    return CodecsAttr::get(link.getContext(), choose(Phase::Forward, step),
                           choose(Phase::InputGradient, step), step);
  }));
}

Codec codecOf(LinkOp link, Phase phase, int64_t step) {
  Codec codec;
  for (CodecsAttr codecs : link.getAllCodecs())
    if (codecs.getFromStep() <= step)
      codec = phase == Phase::Forward ? codecs.getForward() : codecs.getBackward();
  return unlessAutomatic(codec, link.getBandwidth().has_value());
}

Codec codecFor(const Codec &codec, Value tensor) {
  if (codec.isNone() || !elementTypeOf(tensor).isF32() || rankOf(tensor) < 2)
    return {};
  int64_t width = shapeOf(tensor).back();
  if (width < (rankOf(tensor) == 2 ? kNarrowWidth : kSmallestBlock) || bordersLoss(tensor))
    return {};
  if (width < kNarrowWidth || summarisesSequence(tensor))
    return {.format = isQuantized(codec.format) ? NumberFormat::Int8 : codec.format};
  if (codec.reduction == Reduction::Svd && rankOf(tensor) != 3)
    return {.format = codec.format};
  return codec;
}

Codec codecForEvaluation(const Codec &codec) {
  bool isFloats = codec.reduction == Reduction::None && !isQuantized(codec.format);
  return isFloats ? codec : Codec{.format = NumberFormat::Int8};
}

double estimateRatio(const Codec &codec) {
  double bits = codec.share * bitsPerToken(codec.format, kLargestBlock) / kLargestBlock;
  return (bits + (codec.reduction == Reduction::TopK ? bitsPerFlag(codec.share) : 0)) / 32;
}

double estimateBytes(const Codec &codec, Value tensor) {
  Codec taken = codecFor(codec, tensor);
  if (taken.isNone())
    return bytesOf(tensor);
  int64_t width = shapeOf(tensor).back(), tokens = sizeOf(tensor) / width;
  if (taken.reduction == Reduction::Svd) {
    int64_t rank = keptOf(taken, std::min(shapeOf(tensor)[1], width));
    return (tokens * bitsPerToken(taken.format, rank) +
            shapeOf(tensor)[0] * rank * (32 + bitsPerToken(taken.format, width))) /
           8;
  }
  double flags = taken.reduction == Reduction::TopK ? width * bitsPerFlag(taken.share) : 0;
  return tokens * (bitsPerToken(taken.format, keptOf(taken, width)) + flags) / 8;
}

double estimateBits(Value part, std::optional<double> step) {
  if (auto topK = part.getDefiningOp<TopKOp>(); topK && part == topK.getKept())
    return bitsPerFlag(static_cast<double>(sizeOf(topK.getValues())) / sizeOf(part));
  auto quantize = part.getDefiningOp<QuantizeOp>();
  if (!quantize)
    return 8.0 * byteWidth(specOf(part.getType()).dtype);
  if (part == quantize.getScales())
    return kScaleBits;
  if (SplatElementsAttr fixed; matchPattern(quantize.getStep(), m_Constant(&fixed)))
    step = fixed.getSplatValue<float>();
  return 4 + std::log2(quantizerStep(4) / step.value_or(quantizerStep(8))) - kBitsSavedByPacking;
}

double estimateBytes(TransferOp transfer) {
  if (double bits = transfer.getBits(); bits > 0)
    return sizeOf(transfer) * bits / 8;
  auto stage = transfer.getInput().getDefiningOp<StageOp>();
  Value part =
      stage.getBody()->back().getOperand(cast<OpResult>(transfer.getInput()).getResultNumber());
  InputOp input;
  if (auto passed = dyn_cast<BlockArgument>(part))
    input = stage.getInputs()[passed.getArgNumber()].getDefiningOp<InputOp>();
  double bits = estimateBits(part);
  if (transfer.getLimit() > 0)
    bits = llvm::Log2_64_Ceil(transfer.getLimit());
  else if ((input && input.getRole() == InputRole::Mask) ||
           (!transfer.getCarries().empty() && elementTypeOf(part).isInteger(1)))
    bits = 1;
  return sizeOf(part) * bits / 8;
}

int64_t blockSizeFor(int64_t width) {
  // Zeros fill the last block, and cost as much as values once they are rotated.
  auto cost = [&](int64_t size) {
    return llvm::divideCeil(width, size) * bitsPerBlock(NumberFormat::Int4, size);
  };
  int64_t best = kLargestBlock;
  for (int64_t size = best / 2; size >= kSmallestBlock; size /= 2)
    if (cost(size) < cost(best))
      best = size;
  return best;
}

int64_t keptOf(const Codec &codec, int64_t available) {
  // The small term keeps 0.6 * 5 from rounding up to 4.
  return std::max(1.0, std::ceil(codec.share * available - 1e-9));
}

} // namespace neb
