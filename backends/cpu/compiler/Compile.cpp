#include "backends/cpu/compiler/Compile.h"

#include "backends/cpu/Program.h"
#include "backends/cpu/compiler/Emit.h"
#include "backends/cpu/compiler/Library.h"
#include "backends/cpu/runtime/Matrix.h"
#include "backends/fusion/Schedule.h"
#include "backends/fusion/Scores.h"
#include "support/Files.h"
#include "support/Sha256.h"

#include <llvm/ADT/TypeSwitch.h>

namespace neb::cpu {
namespace {

using fusion::Call;
using fusion::product;
using fusion::Sizes;
using fusion::Tensor;

static_assert(Call::kMostRank <= LowRank::kMostDepth);

format::Address encode(fusion::Place place) {
  // In the order of `fusion::Space`.
  constexpr format::Space kSpaces[] = {format::SPACE_SCRATCH,  format::SPACE_ARGUMENT,
                                       format::SPACE_RESULT,   format::SPACE_VARIABLE,
                                       format::SPACE_CONSTANT, format::SPACE_TASK};
  format::Address address;
  address.set_space(kSpaces[llvm::to_underlying(place.space)]);
  address.set_index(place.index);
  address.set_offset_bytes(place.offsetBytes);
  return address;
}

format::Element encode(mlir::Type element) {
  if (element.isF32())
    return format::ELEMENT_F32;
  int64_t width = fusion::byteWidth(element);
  return width == 1 ? format::ELEMENT_I8 : width == 4 ? format::ELEMENT_I32 : format::ELEMENT_I64;
}

format::Scatter::Kind encode(ScatterKind kind) {
  // In the order of `ScatterKind`.
  constexpr format::Scatter::Kind kKinds[] = {format::Scatter::ADD, format::Scatter::MUL,
                                              format::Scatter::MAX, format::Scatter::MIN,
                                              format::Scatter::REPLACE};
  return kKinds[llvm::to_underlying(kind)];
}

/// The tasks depend on the kernel alone, so its sums do not depend on the number of threads.
int64_t chooseRowsPerTask(const fusion::Domain &domain, bool sumsColumns) {
  constexpr int64_t kMostTasks = 64, kLeastElements = 1 << 14;
  // Each task's partial sums cost about as much as two more rows.
  constexpr int64_t kLeastSummedRows = 32;
  return std::max({divideUp(domain.rows, kMostTasks), divideUp(kLeastElements, domain.columns),
                   sumsColumns ? kLeastSummedRows : 1});
}

class ProgramWriter {
public:
  ProgramWriter(const Target &target, mlir::MLIRContext *context)
      : target(target), kernels(mlir::ModuleOp::create(mlir::UnknownLoc::get(context))) {
    loadKernelDialects(*context);
    program.set_version(kProgramVersion);
    program.set_target(std::string(target.name));
  }

  Status addStage(StageOp op) {
    NEB_ASSIGN(fusion::Schedule scheduled, fusion::scheduleStage(op, constants));
    schedule = &scheduled;
    scratchBytes = std::max(scratchBytes, scheduled.scratchBytes);
    format::Stage &stage = *program.add_stages();
    stage.set_name(op.getName().str());
    stage.set_frozen(op.getFrozen());
    stage.set_arguments(op.getNumOperands());
    stage.set_results(op.getNumResults());
    stage.set_variables(op.getVariables().size());
    for (const fusion::Group &group : scheduled.steps) {
      format::Step &step = *stage.add_steps();
      if (auto calls = scheduled.callsOf(group);
          !calls.empty() && llvm::isa<MatmulOp>(calls[0]->op)) {
        addProducts(calls, step);
      } else if (!calls.empty()) {
        const Call *call = calls.front();
        step.set_label(call->op->getName().stripDialect().str());
        llvm::TypeSwitch<mlir::Operation *>(call->op)
            .Case<RoutedMatmulOp, RoutedOuterOp>([&](auto) { addRouted(*call, step); })
            .Case<ScatterOp, CumsumOp, MatrixScanOp, SvdOp>(
                [&](auto callee) { addCall(callee, *call, step); })
            .Default([&](mlir::Operation *) { addAttention(*call, step); });
      } else {
        step.set_label(scheduled.describe(group));
        addKernel(fusion::buildKernel(scheduled.graph, group), *step.mutable_kernel(), 0);
      }
    }
    schedule = nullptr;
    return {};
  }

  Result<CompiledProgram> write(const std::filesystem::path &folder) {
    NEB_TRY(createFolder(folder));
    NEB_TRY(buildLibrary(*kernels, target, folder / kLibraryFile));
    NEB_ASSIGN(*program.mutable_library_sha256(), sha256OfFile(folder / kLibraryFile));
    program.set_constants(constants.bytes());
    program.set_scratch_bytes(scratchBytes);
    program.set_partial_sum_bytes(partialSumBytes);
    program.set_thread_bytes(threadBytes);
    NEB_TRY(writeFile(folder / kProgramFile, program.SerializeAsString()));
    return CompiledProgram{scratchBytes + partialSumBytes + threadBytes + constants.bytes().size()};
  }

private:
  /// The step keeps `ownBytes` of each thread's memory for itself.
  void addKernel(const fusion::Kernel &kernel, format::Kernel &call, int64_t ownBytes) {
    Interface interface(kernel, target.lanes);
    RowPasses passes(kernel);
    auto [function, isNew] = functions.try_emplace(interface.signature, program.functions_size());
    if (isNew) {
      program.add_functions(fmt::format("neb_kernel_{}", function->second));
      emitKernel(*kernels, program.functions(function->second), kernel, interface, passes);
    }
    call.set_function(function->second);
    for (fusion::Place place : interface.operands)
      *call.add_operands() = encode(place);
    for (fusion::Place place : interface.columnSums)
      *call.add_column_sums() = encode(place);
    call.mutable_parameters()->Assign(interface.parameters.begin(), interface.parameters.end());
    call.set_rows(kernel.domain.rows);
    call.set_columns(kernel.domain.columns);
    call.set_rows_per_task(chooseRowsPerTask(kernel.domain, !interface.columnSums.empty()));

    int64_t partialSums = taskCount(call) * call.column_sums_size() * partialSumSize(call);
    partialSumBytes = std::max<int64_t>(partialSumBytes, partialSums * sizeof(float));
    int64_t keptBytes = passes.keptBytesPerColumn * roundUp(call.columns(), kWidestVector);
    threadBytes = std::max(threadBytes, ownBytes + keptBytes);
  }

  format::Address addressOf(const Tensor &tensor) const {
    return encode(schedule->placeOf(tensor));
  }

  format::Matrices matricesOf(const Tensor &tensor) const {
    Sizes strides = tensor.layout.strides;
    format::Matrices matrices;
    *matrices.mutable_address() = addressOf(tensor);
    matrices.mutable_batch_strides()->Assign(strides.begin(), strides.end() - 2);
    matrices.set_row_stride(strides[strides.size() - 2]);
    matrices.set_column_stride(strides.back());
    mlir::Type element = schedule->graph.typeOf(tensor);
    matrices.set_format(element.isBF16()  ? format::Matrices::BF16
                        : element.isF16() ? format::Matrices::F16
                                          : format::Matrices::F32);
    return matrices;
  }

  format::Matrices rhsOf(const Call &call) const {
    format::Matrices rhs = matricesOf(call.inputs[1]);
    if (call.packedBits)
      rhs.set_format(call.packedBits == 8 ? format::Matrices::PACKED_8
                                          : format::Matrices::PACKED_4);
    return rhs;
  }

  format::AxisView axisViewOf(const Tensor &tensor, int64_t axis) const {
    format::AxisView view;
    *view.mutable_address() = addressOf(tensor);
    view.set_element(encode(schedule->graph.typeOf(tensor)));
    view.set_outer(product(tensor.shape().take_front(axis)));
    view.set_size(tensor.shape()[axis]);
    view.set_inner(product(tensor.shape().drop_front(axis + 1)));
    return view;
  }

  void addProducts(llvm::ArrayRef<const Call *> calls, format::Step &step) {
    format::Matmul &first = *step.mutable_matmul() = describeProduct(*calls.front());
    int64_t columns = first.n();
    for (const Call *call : calls.drop_front()) {
      format::Matmul &next = *first.add_joined() = describeProduct(*call);
      next.clear_lhs();
      columns += next.n();
    }
    step.set_label(fmt::format("{}matmul {}x{}x{}x{}", first.in_integers() ? "integer_" : "",
                               product(calls.front()->outputs[0].shape().drop_back(2)), first.m(),
                               columns, first.k() + first.rank()));
  }

  format::Matmul describeProduct(const Call &call) {
    auto op = llvm::cast<MatmulOp>(call.op);
    Sizes shape = call.outputs[0].shape(), batch = shape.drop_back(2);
    format::Matmul matmul;
    matmul.mutable_batch()->Assign(batch.begin(), batch.end());
    matmul.set_m(shape[batch.size()]);
    matmul.set_n(shape.back());
    matmul.set_k(call.inputs[0].shape().back());
    *matmul.mutable_lhs() = matricesOf(call.inputs[0]);
    *matmul.mutable_rhs() = rhsOf(call);
    *matmul.mutable_result() = matricesOf(call.outputs[0]);
    matmul.set_accumulate(schedule->graph[call.outputs[0].node].overwrites != fusion::kNoNode);
    if (op->hasAttr(kZeroTailAttr) && batch.empty() && matmul.result().column_stride() == 1)
      matmul.set_zero_tail(op.getTransposeLhs() ? format::Matmul::COLUMNS : format::Matmul::ROWS);
    program.set_multiplies_bf16(program.multiplies_bf16() ||
                                matmul.lhs().format() == format::Matrices::BF16);
    matmul.set_in_integers(op->hasAttr(kInIntegersAttr) && call.packedBits &&
                           matmul.lhs().format() == format::Matrices::F32 &&
                           matmul.lhs().column_stride() == 1);
    if (call.hasLowRank()) {
      matmul.set_rank(call.inputs[2].shape().back());
      *matmul.mutable_low_rank_lhs() = matricesOf(call.inputs[2]);
      *matmul.mutable_low_rank_rhs() = matricesOf(call.inputs[3]);
    }
    return matmul;
  }

  void addRouted(const Call &call, format::Step &step) {
    format::Routed &routed = *step.mutable_routed();
    const Tensor &result = call.outputs[0];
    routed.set_is_outer(llvm::isa<RoutedOuterOp>(call.op));
    routed.add_experts((routed.is_outer() ? result : call.inputs[1]).shape()[0]);
    routed.set_rows(call.inputs[0].shape()[0]);
    routed.set_k(call.inputs[0].shape()[1]);
    routed.set_n(result.shape().back());
    *routed.mutable_lhs() = matricesOf(call.inputs[0]);
    *routed.mutable_rhs() = rhsOf(call);
    *routed.mutable_result() = matricesOf(result);
    *routed.mutable_choices() = addressOf(call.inputs[2]);
    routed.set_accumulate(schedule->graph[result.node].overwrites != fusion::kNoNode);
    routed.set_in_integers(call.op->hasAttr(kInIntegersAttr) && call.packedBits &&
                           routed.lhs().format() == format::Matrices::F32);
    threadBytes = std::max(threadBytes, threadBytesOf(routed));
    partialSumBytes = std::max(partialSumBytes, orderBytesOf(routed));
    step.set_label(fmt::format("{} {}x{}x{}x{}", step.label(), routed.experts(0), routed.rows(),
                               routed.n(), routed.k()));
  }

  void addAttention(const Call &call, format::Step &step) {
    auto options = fusion::AttentionOptions::of(call.op);
    llvm::ArrayRef<Tensor> inputs = llvm::ArrayRef(call.inputs).drop_front(options.isGradient);
    Sizes scores = options.scoreShape;
    format::Attention &attention = *step.mutable_attention();
    attention.mutable_batch()->Assign(scores.begin(), scores.begin() + 2);
    attention.set_queries(scores[2]);
    attention.set_keys(scores[3]);
    attention.set_key_width(inputs[1].shape().back());
    attention.set_value_width(inputs[2].shape().back());
    attention.set_scale(static_cast<float>(options.scale));
    // The gradient of a bias is stored for every key, seen or not.
    attention.set_skip_later_keys(options.causal && call.outputs.size() < 4);
    // More queries than keys could leave a tile with none.
    attention.set_window(call.outputs.size() < 4 && scores[2] <= scores[3] ? options.window : 0);
    attention.set_sharers(scores[1] / inputs[1].shape()[1]);
    *attention.mutable_query() = matricesOf(inputs[0]);
    *attention.mutable_key() = matricesOf(inputs[1]);
    *attention.mutable_value() = matricesOf(inputs[2]);
    if (options.isGradient) {
      *attention.mutable_result_gradient() = matricesOf(call.inputs[0]);
      *attention.mutable_query_gradient() = matricesOf(call.outputs[0]);
      *attention.mutable_key_gradient() = matricesOf(call.outputs[1]);
      *attention.mutable_value_gradient() = matricesOf(call.outputs[2]);
    } else {
      *attention.mutable_result() = matricesOf(call.outputs[0]);
    }
    fusion::KeySpan span = {keysPerTile(attention), kQueriesPerTile};
    if (attention.window() > 0)
      span.before = reachOf(attention);
    addKernel(fusion::buildScoreKernel(schedule->graph, call, span), *attention.mutable_kernel(),
              2 * tileBytes(attention));
    step.set_label(fmt::format("{}{} {}x{}x{}x{}", attention.skip_later_keys() ? "causal_" : "",
                               step.label(), scores[0] * scores[1], scores[2], span.count,
                               attention.key_width()));
  }

  void addCall(ScatterOp op, const Call &call, format::Step &step) {
    format::Scatter &scatter = *step.mutable_scatter();
    scatter.set_kind(encode(op.getKind()));
    *scatter.mutable_target() = axisViewOf(call.outputs[0], op.getAxis());
    *scatter.mutable_indices() = addressOf(call.inputs[0]);
    *scatter.mutable_updates() = addressOf(call.inputs[1]);
    scatter.set_count(sizeOf(op.getIndices()));
  }

  void addCall(CumsumOp op, const Call &call, format::Step &step) {
    *step.mutable_cumsum()->mutable_target() = axisViewOf(call.outputs[0], op.getAxis());
    step.mutable_cumsum()->set_reverse(op.getReverse());
  }

  void addCall(MatrixScanOp op, const Call &call, format::Step &step) {
    format::MatrixScan &scan = *step.mutable_matrix_scan();
    Sizes shape = shapeOf(op);
    scan.mutable_batch()->Assign(shape.begin(), shape.begin() + 2);
    scan.set_rows(shape[2]);
    scan.set_columns(shape[3]);
    *scan.mutable_factors() = matricesOf(call.inputs[0]);
    *scan.mutable_terms() = matricesOf(call.outputs[0]);
    scan.set_reverse(op.getReverse());
  }

  void addCall(SvdOp op, const Call &call, format::Step &step) {
    format::Svd &svd = *step.mutable_svd();
    svd.set_batch(shapeOf(op.getInput())[0]);
    svd.set_rows(shapeOf(op.getInput())[1]);
    svd.set_columns(shapeOf(op.getInput())[2]);
    svd.set_rank(shapeOf(op.getValues())[1]);
    *svd.mutable_input() = addressOf(call.inputs[0]);
    *svd.mutable_left() = addressOf(call.outputs[0]);
    *svd.mutable_values() = addressOf(call.outputs[1]);
    *svd.mutable_right() = addressOf(call.outputs[2]);
  }

  const Target &target;
  mlir::OwningOpRef<mlir::ModuleOp> kernels;
  llvm::StringMap<int> functions; ///< By signature.
  fusion::ConstantPool constants;
  format::Program program;
  const fusion::Schedule *schedule = nullptr; ///< Of the stage being added.
  int64_t scratchBytes = 0;
  int64_t partialSumBytes = 0;
  int64_t threadBytes = 0;
};

} // namespace

Result<CompiledProgram> compileStages(const Target &target, llvm::ArrayRef<StageOp> stages,
                                      const std::filesystem::path &programFolder) {
  mlir::MLIRContext spare(mlir::MLIRContext::Threading::DISABLED);
  ProgramWriter writer(target, stages.empty() ? &spare : stages.front()->getContext());
  for (StageOp stage : stages)
    NEB_TRY(writer.addStage(stage));
  return writer.write(programFolder);
}

extern const BackendCompiler kCompiler{
    [](const DeviceTarget &target) -> Status {
      NEB_TRY(findTarget(target.target));
      return {};
    },
    [](const DeviceTarget &target, llvm::ArrayRef<StageOp> stages,
       const std::filesystem::path &folder) {
      return compileStages(*findTarget(target.target), stages, folder);
    }};

} // namespace neb::cpu
