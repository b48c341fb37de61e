// Attention as calls of cuDNN. Its gradient repeats its bits only if it may keep that of the
// scores, [heads, queries, keys] of bf16. So it gets some heads at a time.
#include "backends/cuda/compiler/Attention.h"
#include "backends/fusion/Scores.h"

namespace neb::cuda {
namespace {

using Form = format::AttentionForm;
using fusion::AttentionOptions;

/// cuDNN pads the scores to whole tiles.
constexpr int64_t kTileSide = 128;
/// One head of 16,384 tokens.
constexpr int64_t kMostHeadBytes = 512 << 20;

int64_t scoreBytesOfHead(fusion::Sizes scores) {
  return 2 * roundUp(scores[2], kTileSide) * roundUp(scores[3], kTileSide);
}

/// The largest divisor of `count` that is at most `most`, or else one.
int64_t divisorUpTo(int64_t count, int64_t most) {
  int64_t divisor = std::clamp<int64_t>(most, 1, count);
  while (count % divisor != 0)
    --divisor;
  return divisor;
}

/// cuDNN checks even the stride of an axis of size one.
void describe(Form::Role role, const View &view, Form::Tensor &tensor) {
  tensor.set_role(role);
  int64_t extent = 1;
  Shape strides = view.strides;
  for (int axis = 3; axis >= 0; --axis) {
    strides[axis] = view.shape[axis] == 1 ? extent : strides[axis];
    extent = std::max(extent, strides[axis] * view.shape[axis]);
  }
  tensor.mutable_shape()->Assign(view.shape.begin(), view.shape.end());
  tensor.mutable_strides()->Assign(strides.begin(), strides.end());
}

class CallWriter {
public:
  CallWriter(StepWriter &step, mlir::Operation *op, const Operands &operands)
      : step(step), options(AttentionOptions::of(op)), operands(operands),
        scores(options.scoreShape), rows(scores[0]), heads(scores[1]),
        f32(mlir::Float32Type::get(op->getContext())) {
    for (Form::Role role : {Form::QUERY, Form::KEY, Form::VALUE})
      tensors[role] = operands.inputs[options.isGradient + role];
    if (options.bias)
      tensors[Form::BIAS] = alignedBias(operands.inputs[options.biasInput()]);
  }

  void writeResult() {
    tensors[Form::RESULT] = operands.outputs[0];
    if (operands.outputs.size() == 2) {
      const View &terms = operands.outputs[1];
      tensors[Form::LOG_SUM_EXP] = forEachQuery(terms.place);
      step.launchEach("zeros", terms.elements() / 2, [&](Code &code, const Reg &index) {
        code.buffer(terms.part(0, 1, 1).place, code.f32).store(index, 0.0);
      });
    }
    writeCalls(0);
  }

  void writeGradients() {
    int64_t sharers = heads / tensors[Form::KEY].shape[1];
    int64_t fitting = Tuning::current().scoreBytes / scoreBytesOfHead(scores);
    rows = divisorUpTo(rows, fitting / heads);
    heads = fitting < sharers ? divisorUpTo(sharers, fitting)
                              : sharers * divisorUpTo(heads / sharers, fitting / sharers);

    tensors[Form::GRADIENT] = operands.inputs[0];
    tensors[Form::RESULT] = operands.inputs[AttentionOptions::kMeanGradientInput];
    // These start afresh for each call, and so are aligned at any length.
    for (Form::Role role : {Form::LOG_SUM_EXP, Form::MEAN_GRADIENT})
      tensors[role] = step.temporary(f32, {rows, heads, scores[2], 1});
    tensors[Form::QUERY_GRADIENT] = operands.outputs[0];
    // Where the heads that share keys take several calls, each call gives a part of the sum.
    constexpr Form::Role kShared[] = {Form::KEY_GRADIENT, Form::VALUE_GRADIENT};
    for (auto [role, sum] : llvm::zip_equal(kShared, llvm::drop_begin(operands.outputs))) {
      Shape parts = sum.shape;
      parts[1] = scores[1] / heads;
      tensors[role] = heads < sharers ? step.temporary(sum.element, parts) : sum;
    }
    // Beside the scores' gradient, it keeps those of the keys and values for each head.
    int64_t widths = tensors[Form::KEY].shape[3] + tensors[Form::VALUE].shape[3];
    writeCalls(rows * heads *
               (scoreBytesOfHead(scores) + 2 * roundUp(scores[3], kTileSide) * widths));
    for (auto [role, sum] : llvm::zip_equal(kShared, llvm::drop_begin(operands.outputs)))
      if (heads < sharers)
        writeHeadSums(step, tensors[role], sum);
  }

private:
  View forEachQuery(fusion::Place place) const {
    Shape shape = reduceShape(scores, 3);
    return {place, f32, shape, fusion::Layout::dense(shape).strides};
  }

  /// As [batch, heads or 1, 1, keys], with aligned rows.
  View alignedBias(const View &bias) {
    View own = bias.part(2, 0, 1).part(1, 0, bias.strides[1] ? scores[1] : 1);
    Shape padded = own.shape;
    padded[3] = roundUp(padded[3], kRowAlignment);
    if (own.strides == fusion::Layout::dense(padded).strides && own.place.offsetBytes % 16 == 0)
      return own;
    View aligned = step.temporary(f32, padded).part(3, 0, scores[3]);
    step.launchEach("bias", own.elements(), [&](Code &code, const Reg &index) {
      auto number = [&](int64_t value) { return code.parameter(value, code.i64); };
      Reg keys = number(scores[3]), count = number(own.shape[1]), line = index / keys;
      Reg offset = line / count * number(bias.strides[0]) + line % count * number(bias.strides[1]) +
                   index % keys * number(bias.strides[3]);
      Reg value = code.buffer(bias.place, f32).load(offset);
      code.buffer(aligned.place, f32).store(line * number(padded[3]) + index % keys, value);
    });
    return aligned;
  }

  /// The log-sum-exp of the queries of the call that starts there, as one term.
  void addTerms(int64_t row, int64_t head) {
    View terms =
        operands.inputs[AttentionOptions::kLogSumExpInput].part(1, row, 1).part(2, head, 1);
    const View &sums = tensors[Form::LOG_SUM_EXP];
    step.launchEach("log_sum_exp", sums.elements(), [&](Code &code, const Reg &index) {
      auto term = [&](int half) {
        return code.buffer(terms.part(0, half, 1).place, f32).load(index);
      };
      Reg first = term(0), second = term(1);
      code.buffer(sums.place, f32).store(index, first + second);
    });
  }

  void writeCalls(int64_t workspaceBytes) {
    constexpr int64_t kBookkeepingBytes = 1 << 16;
    Form form;
    form.set_is_gradient(options.isGradient);
    form.set_scale(static_cast<float>(options.scale));
    form.set_cap(static_cast<float>(options.cap));
    form.set_causal(options.causal);
    form.set_window(options.window < scores[2] ? static_cast<int32_t>(options.window) : 0);
    form.set_workspace_bytes(workspaceBytes + kBookkeepingBytes);
    View workspace = step.temporary(mlir::IntegerType::get(f32.getContext(), 8),
                                    static_cast<int64_t>(form.workspace_bytes()));
    for (int64_t row = 0; row < scores[0]; row += rows)
      for (int64_t head = 0; head < scores[1]; head += heads) {
        llvm::SmallVector<View> parts;
        form.clear_tensors();
        if (options.isGradient)
          addTerms(row, head);
        for (const auto &[role, view] : tensors) {
          int64_t sharers = scores[1] / view.shape[1];
          parts.push_back(
              role >= Form::LOG_SUM_EXP
                  ? view
                  : view.part(0, row, rows).part(1, head / sharers, divideUp(heads, sharers)));
          describe(role, parts.back(), *form.add_tensors());
        }
        step.callDnn(form, parts, workspace);
      }
  }

  StepWriter &step;
  AttentionOptions options;
  const Operands &operands;
  fusion::Sizes scores;
  int64_t rows, heads; ///< In each call.
  mlir::Type f32;
  std::map<Form::Role, View> tensors;
};

} // namespace

std::string whyNotDnn(mlir::Operation *op, const Arch &arch) {
  AttentionOptions options = AttentionOptions::of(op);
  fusion::Sizes scores = options.scoreShape;
  mlir::ValueRange matrices = op->getOperands().take_front(options.matrixInputs());
  auto spread = options.bias ? options.bias.getDefiningOp<BroadcastOp>() : BroadcastOp();
  int64_t widest = arch.capability == 90 || !options.isGradient ? 256 : 128;
  if (!elementTypeOf(matrices[0]).isBF16())
    return "precision is not bf16";
  if (options.dropoutKeys)
    return "it has dropout";
  if (!elementTypeOf(op->getResult(0)).isBF16() || op->getNumResults() == 4 ||
      (options.bias && (!spread || shapeOf(spread.getInput())[2] != 1)))
    return "it has a bias other than a mask of padding";
  for (mlir::Value matrix : matrices)
    if (int64_t width = shapeOf(matrix)[3]; width % kRowAlignment != 0 || width > widest)
      return fmt::format("cuDNN has no {} for heads of width {} on {}",
                         options.isGradient ? "gradient" : "kernel", width, arch.name);
  if (options.window > 0 && (!options.causal || scores[2] > scores[3]))
    return "cuDNN lacks this window";
  if (scores[2] == 1 || scores[3] == 1)
    return "it has only one position";
  if (options.isGradient && scoreBytesOfHead(scores) > kMostHeadBytes)
    return "cuDNN would need too much memory for rows this long";
  return "";
}

void writeDnnAttention(StepWriter &step, mlir::Operation *op, const Operands &operands) {
  CallWriter writer(step, op, operands);
  llvm::isa<AttentionOp>(op) ? writer.writeResult() : writer.writeGradients();
}

} // namespace neb::cuda
