#include "backends/cuda/compiler/Compile.h"

#include "backends/cuda/Program.h"
#include "backends/cuda/compiler/StepWriter.h"
#include "backends/fusion/Schedule.h"
#include "support/Files.h"
#include "support/Sha256.h"

namespace neb::cuda {
namespace {

static_assert(llvm::to_underlying(fusion::Space::Scratch) == format::SPACE_SCRATCH &&
              llvm::to_underlying(fusion::Space::Argument) == format::SPACE_ARGUMENT &&
              llvm::to_underlying(fusion::Space::Result) == format::SPACE_RESULT &&
              llvm::to_underlying(fusion::Space::Variable) == format::SPACE_VARIABLE &&
              llvm::to_underlying(fusion::Space::Constant) == format::SPACE_CONSTANT &&
              llvm::to_underlying(fusion::Space::Task) == format::SPACE_WORKSPACE);

format::Word encode(const Argument &argument) {
  format::Word word;
  if (const auto *place = std::get_if<fusion::Place>(&argument)) {
    word.set_space(static_cast<format::Space>(place->space));
    word.set_index(place->index);
    word.set_offset(place->offsetBytes);
  } else if (const auto *number = std::get_if<int64_t>(&argument)) {
    word.set_space(format::SPACE_NUMBER);
    word.set_offset(*number);
  } else {
    word.set_space(format::SPACE_DIVERGED);
  }
  return word;
}

/// The leading dimension, if the last two axes lie as cuBLAS's matrices do: column by column.
std::optional<int64_t> leadingDimension(const View &view) {
  int64_t rows = view.shape.end()[-2], columns = view.shape.back();
  int64_t leading = columns == 1 ? rows : view.strides.back();
  if ((rows == 1 || view.strides.end()[-2] == 1) && leading >= rows)
    return leading;
  return std::nullopt;
}

/// An axis of a batch of products, with the strides of A, B and C.
struct BatchAxis {
  int64_t size = 1;
  std::array<int64_t, 3> strides = {};
};

/// Joins axes that follow one another in all three operands.
llvm::SmallVector<BatchAxis> batchAxes(const std::array<View, 3> &views) {
  llvm::SmallVector<BatchAxis> axes;
  for (auto [index, size] : llvm::enumerate(llvm::ArrayRef(views[2].shape).drop_back(2))) {
    BatchAxis axis = {size,
                      {views[0].strides[index], views[1].strides[index], views[2].strides[index]}};
    auto follows = [&](int view) { return axes.back().strides[view] == size * axis.strides[view]; };
    if (size == 1)
      continue;
    if (!axes.empty() && llvm::all_of(llvm::seq(3), follows))
      axis.size *= axes.pop_back_val().size;
    axes.push_back(axis);
  }
  return axes;
}

class ProgramWriter final : StepWriter {
public:
  ProgramWriter(Precision precision, mlir::MLIRContext *context)
      : precision(precision), module(context) {}

  Status addStage(StageOp op) {
    NEB_ASSIGN(fusion::Schedule schedule, fusion::scheduleStage(op, constants));
    program.set_scratch_bytes(std::max<uint64_t>(program.scratch_bytes(), schedule.scratchBytes));
    format::Stage &stage = *program.add_stages();
    stage.set_name(op.getName().str());
    stage.set_arguments(op.getNumOperands());
    stage.set_results(op.getNumResults());
    stage.set_variables(op.getVariables().size());
    for (const fusion::Group &group : schedule.steps) {
      step = stage.add_steps();
      workspaceBytes = 0;
      Status status;
      auto calls = schedule.callsOf(group);
      for (const fusion::Call *call : calls) {
        workspaceBytes = 0;
        status = addCall(schedule, *call);
        stage.set_may_diverge(stage.may_diverge() || llvm::isa<SvdOp>(call->op));
      }
      if (calls.empty()) {
        step->set_label(schedule.describe(group));
        writeFused(*this, fusion::buildKernel(schedule.graph, group));
      }
      if (overflowed)
        status = badInput("a size is beyond CUDA's limit of 2^31; use more micro-batches");
      if (!status)
        return badInput("stage \"{}\", {}: {}", stage.name(), step->label(),
                        status.error().message);
    }
    return {};
  }

  Result<CompiledProgram> write(const Arch &arch, const std::filesystem::path &folder) {
    for (const KernelModule::Kernel &kernel : module.kernels()) {
      format::Kernel &entry = *program.add_kernels();
      entry.set_name(kernel.name);
      entry.set_threads(kernel.threads);
      entry.set_shared_bytes(kernel.sharedBytes);
    }
    NEB_ASSIGN(std::string ptx, module.toPtx(arch));
    program.set_version(kProgramVersion);
    program.set_arch(std::string(arch.name));
    program.set_ptx_sha256(sha256(ptx));
    program.set_constants(constants.bytes());
    NEB_TRY(createFolder(folder));
    NEB_TRY(writeFile(folder / kPtxFile, ptx));
    NEB_TRY(writeFile(folder / kProgramFile, program.SerializeAsString()));
    return CompiledProgram{Arena(program).bytes};
  }

private:
  Status addCall(const fusion::Schedule &schedule, const fusion::Call &call) {
    auto viewOf = [&](const fusion::Tensor &tensor) {
      return View{schedule.placeOf(tensor), schedule.graph.typeOf(tensor), tensor.layout.shape,
                  tensor.layout.strides};
    };
    Operands operands = {llvm::map_to_vector(call.inputs, viewOf),
                         llvm::map_to_vector(call.outputs, viewOf)};
    std::string name = call.op->getName().stripDialect().str();
    fusion::Sizes shape = operands.outputs[0].shape;
    step->set_label(name);
    if (llvm::isa<MatmulOp>(call.op)) {
      step->set_label(fmt::format("matmul {}x{}x{}x{}", fusion::product(shape.drop_back(2)),
                                  shape.end()[-2], shape.back(), operands.inputs[0].shape.back()));
      // An outer product, as of rotary angles, needs all its digits and would gain nothing. A
      // codec's rotation must be undone by the other cloud.
      const fusion::Node &node = schedule.graph[call.outputs[0].node];
      takesTf32 = precision == Precision::Tf32 && node.origin == "matmul" &&
                  operands.inputs[0].shape.back() > 1;
      bool accumulates = node.overwrites != fusion::kNoNode;
      if (operands.inputs[0].element != operands.inputs[1].element)
        writeHeldProduct(*this, operands, call.packedBits, accumulates);
      else
        multiply(operands.inputs[0], operands.inputs[1], operands.outputs[0], accumulates);
      if (call.hasLowRank())
        multiply(operands.inputs[2], operands.inputs[3], operands.outputs[0], /*accumulate=*/true);
    } else if (llvm::isa<AttentionOp, AttentionGradOp>(call.op)) {
      fusion::Sizes keys = operands.inputs[llvm::isa<AttentionOp>(call.op) ? 1 : 2].shape;
      step->set_label(
          fmt::format("{} {}x{}x{}x{}", name, shape[0] * shape[1], shape[2], keys[2], keys[3]));
      return writeAttention(*this, call.op, operands, precision);
    } else if (auto scatter = llvm::dyn_cast<ScatterOp>(call.op)) {
      narrow(std::max(operands.inputs[0].elements(), shape[scatter.getAxis()]));
      writeScatter(*this, scatter, operands);
    } else if (auto cumsum = llvm::dyn_cast<CumsumOp>(call.op)) {
      writeCumsum(*this, cumsum, operands);
    } else if (llvm::isa<SvdOp>(call.op)) {
      writeSvd(*this, operands);
    } else {
      return badInput("the cuda device lacks this op");
    }
    return {};
  }

  void launch(llvm::StringRef kind, int64_t blocks, int threads,
              llvm::function_ref<void(Code &)> write) override {
    KernelModule::Launch added = module.add(kind, threads, write);
    format::Launch &launch = *step->add_commands()->mutable_launch();
    launch.set_kernel(added.kernel);
    launch.set_blocks(narrow(blocks));
    for (const Argument &argument : added.arguments)
      *launch.add_arguments() = encode(argument);
  }

  void multiply(const View &lhs, const View &rhs, const View &result, bool accumulate) override {
    // A result that lies row by row is the column-major result of the transposed product.
    if (!leadingDimension(result))
      return multiply(rhs.transposed(), lhs.transposed(), result.transposed(), accumulate);
    std::array<View, 3> views = {lhs, rhs, result};
    // One call takes one stride for each operand. It gets the longest axis whose strides are not
    // negative, and each index of the others gets a call.
    llvm::SmallVector<BatchAxis> axes = batchAxes(views);
    axes.emplace_back();
    BatchAxis *longest = std::ranges::max_element(axes, {}, [](const BatchAxis &axis) {
      return std::ranges::min(axis.strides) < 0 ? 0 : axis.size;
    });
    BatchAxis inCall = std::exchange(*longest, {});

    format::Gemm gemm;
    gemm.set_arithmetic(lhs.element.isF64()    ? format::Gemm::F64
                        : lhs.element.isBF16() ? format::Gemm::BF16
                        : takesTf32            ? format::Gemm::TF32
                                               : format::Gemm::F32);
    gemm.set_m(narrow(result.shape.end()[-2]));
    gemm.set_n(narrow(result.shape.back()));
    gemm.set_k(narrow(lhs.shape.back()));
    gemm.set_batch(narrow(inCall.size));
    gemm.set_accumulate(accumulate);
    int64_t calls = fusion::product(fusion::Sizes(result.shape).drop_back(2)) / inCall.size;
    for (int64_t call = 0; call < calls; ++call) {
      for (auto [index, view, matrices] : llvm::enumerate(
               views, std::array{gemm.mutable_a(), gemm.mutable_b(), gemm.mutable_c()})) {
        fusion::Place start = view.place;
        int64_t rest = call;
        for (const BatchAxis &axis : axes) {
          start.offsetBytes +=
              rest % axis.size * axis.strides[index] * fusion::byteWidth(view.element);
          rest /= axis.size;
        }
        *matrices->mutable_start() = encode(start);
        matrices->set_transposed(!leadingDimension(view));
        matrices->set_leading(
            narrow(*leadingDimension(matrices->transposed() ? view.transposed() : view)));
        matrices->set_stride(inCall.strides[index]);
      }
      *step->add_commands()->mutable_gemm() = gemm;
    }
  }

  View temporary(mlir::Type element, fusion::Sizes shape) override {
    View view = {{fusion::Space::Task, 0, workspaceBytes},
                 element,
                 Shape(shape),
                 fusion::Layout::dense(shape).strides};
    workspaceBytes += roundUp(view.elements() * fusion::byteWidth(element), Arena::kAlignment);
    program.set_workspace_bytes(std::max<uint64_t>(program.workspace_bytes(), workspaceBytes));
    return view;
  }

  int32_t narrow(int64_t size) {
    overflowed |= size > INT32_MAX;
    return static_cast<int32_t>(size);
  }

  Precision precision;
  KernelModule module;
  fusion::ConstantPool constants;
  format::Program program;
  format::Step *step = nullptr;
  int64_t workspaceBytes = 0; ///< Of the step being added.
  bool takesTf32 = false;     ///< Of the product being added.
  bool overflowed = false;
};

} // namespace

Result<CompiledProgram> compileStages(const Arch &arch, Precision precision,
                                      llvm::ArrayRef<StageOp> stages,
                                      const std::filesystem::path &programFolder) {
  mlir::MLIRContext spare(mlir::MLIRContext::Threading::DISABLED);
  ProgramWriter writer(precision, stages.empty() ? &spare : stages.front()->getContext());
  for (StageOp stage : stages)
    NEB_TRY(writer.addStage(stage));
  return writer.write(arch, programFolder);
}

extern const BackendCompiler kCompiler{
    [](const DeviceTarget &target) -> Status {
      NEB_TRY(findArch(target.variant));
      return {};
    },
    [](const DeviceTarget &target, llvm::ArrayRef<StageOp> stages,
       const std::filesystem::path &folder) {
      return compileStages(*findArch(target.variant), traitsOf(target).precision, stages, folder);
    }};

} // namespace neb::cuda
