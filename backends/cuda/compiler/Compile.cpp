#include "backends/cuda/compiler/Compile.h"

#include "backends/cuda/compiler/Attention.h"
#include "backends/cuda/compiler/Products.h"
#include "backends/fusion/Schedule.h"
#include "support/Files.h"
#include "support/Sha256.h"

#include <set>

namespace neb::cuda {
namespace {

using Commands = google::protobuf::RepeatedPtrField<format::Command>;

/// The memory from the first element of an operand of attention to its last.
format::Choice::Tensor describeSpan(const View &view, bool isOutput) {
  using Tensor = format::Choice::Tensor;
  fusion::Place start = view.place;
  int64_t width = fusion::byteWidth(view.element), bytes = width;
  for (auto [size, stride] : llvm::zip_equal(view.shape, view.strides)) {
    start.offsetBytes += std::min<int64_t>(0, (size - 1) * stride * width);
    bytes += (size - 1) * std::abs(stride) * width;
  }
  Tensor tensor;
  *tensor.mutable_start() = encode(start);
  tensor.set_type(view.element.isBF16() ? Tensor::BF16
                  : isOutput            ? Tensor::TWO_TERMS
                                        : Tensor::F32);
  tensor.set_bytes(bytes);
  return tensor;
}

class ProgramWriter final : StepWriter {
public:
  ProgramWriter(const Arch &arch, Precision precision, mlir::MLIRContext *context)
      : arch(arch), precision(precision), module(context) {}

  Status addStage(StageOp op) {
    constexpr fusion::CallAbilities kAbilities = {/*roundsResults=*/true, kRowAlignment};
    NEB_ASSIGN(fusion::Schedule schedule, fusion::scheduleStage(op, constants, kAbilities));
    program.set_scratch_bytes(std::max<uint64_t>(program.scratch_bytes(), schedule.scratchBytes));
    format::Stage &stage = *program.add_stages();
    stage.set_name(op.getName().str());
    stage.set_arguments(op.getNumOperands());
    stage.set_results(op.getNumResults());
    stage.set_variables(op.getVariables().size());
    for (const fusion::Group &group : schedule.steps) {
      step = stage.add_steps();
      commands = step->mutable_commands();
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

  Result<CompiledProgram> write(const std::filesystem::path &folder) {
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
    scale = call.scale;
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
      if (!whyNotDnn(call.op, arch).empty())
        return writeOwnAttention(*this, call.op, operands, precision);
      Status status;
      choose(
          operands, [&] { writeDnnAttention(*this, call.op, operands); },
          [&] { status = writeOwnAttention(*this, call.op, operands, precision); });
      return status;
    } else if (llvm::isa<RoutedMatmulOp, RoutedOuterOp>(call.op)) {
      narrow(operands.inputs[2].elements());
      writeRouted(*this, operands, call.packedBits,
                  schedule.graph[call.outputs[0].node].overwrites != fusion::kNoNode,
                  operands.inputs[0].element.isF32() && precision != Precision::Tf32);
    } else if (auto scan = llvm::dyn_cast<MatrixScanOp>(call.op)) {
      takesTf32 = false;
      writeMatrixScan(*this, scan, operands);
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
    format::Launch &launch = *commands->Add()->mutable_launch();
    launch.set_kernel(added.kernel);
    launch.set_blocks(narrow(blocks));
    for (const Argument &argument : added.arguments)
      *launch.add_arguments() = encode(argument);
  }

  void multiply(const View &lhs, const View &rhs, const View &result, bool accumulate) override {
    std::vector<format::Gemm> calls = planProduct(lhs, rhs, result, accumulate, takesTf32);
    overflowed |= calls.empty();
    for (format::Gemm &call : calls) {
      if (scale != 1)
        call.set_scale(static_cast<float>(scale));
      *commands->Add()->mutable_gemm() = std::move(call);
    }
  }

  void countBytes(int64_t bytes) override {
    commands->rbegin()->mutable_launch()->set_moved_bytes(bytes);
  }

  void choose(const Operands &operands, llvm::function_ref<void()> byDnn,
              llvm::function_ref<void()> byOwnKernels) override {
    format::Choice &choice = *commands->Add()->mutable_choice();
    for (const View &view : operands.inputs)
      *choice.add_inputs() = describeSpan(view, /*isOutput=*/false);
    for (const View &view : operands.outputs)
      *choice.add_outputs() = describeSpan(view, /*isOutput=*/true);
    Commands *outer = commands;
    int64_t taken = workspaceBytes;
    commands = choice.mutable_by_own_kernels();
    byOwnKernels();
    workspaceBytes = taken;
    commands = choice.mutable_by_cudnn();
    byDnn();
    choice.set_form(lastForm);
    commands = outer;
  }

  void callDnn(const format::AttentionForm &form, llvm::ArrayRef<View> tensors,
               const View &workspace) override {
    auto [known, isNew] = forms.try_emplace(form.SerializeAsString(), forms.size());
    if (isNew)
      *program.add_attention_forms() = form;
    format::Attention &call = *commands->Add()->mutable_attention();
    call.set_form(lastForm = known->second);
    for (const View &view : tensors)
      *call.add_tensors() = encode(view.place);
    *call.mutable_workspace() = encode(workspace.place);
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

  Arch arch;
  Precision precision;
  KernelModule module;
  fusion::ConstantPool constants;
  format::Program program;
  llvm::StringMap<uint32_t> forms; ///< The index of each form of attention, by its bytes.
  uint32_t lastForm = 0;
  format::Step *step = nullptr;
  Commands *commands = nullptr; ///< Those of the step, or of one way of its choice.
  int64_t workspaceBytes = 0;   ///< Of the step being added.
  bool takesTf32 = false;       ///< Of the product being added.
  double scale = 1;             ///< Likewise.
  bool overflowed = false;
};

std::vector<std::string> describeAttention(const DeviceTarget &target,
                                           llvm::ArrayRef<StageOp> stages) {
  std::set<std::string> ways;
  for (StageOp stage : stages)
    for (mlir::Operation &op : *stage.getBody())
      // That of a single query, as in a classifier's last layer, takes no time.
      if (llvm::isa<AttentionOp, AttentionGradOp>(op) && shapeOf(op.getResult(0))[2] > 1) {
        std::string reason = whyNotDnn(&op, *findArch(target.variant));
        ways.insert(reason.empty() ? "cuDNN's kernel" : "Nebula's slower kernel, as " + reason);
      }
  return {ways.begin(), ways.end()};
}

} // namespace

Result<CompiledProgram> compileStages(const Arch &arch, Precision precision,
                                      llvm::ArrayRef<StageOp> stages,
                                      const std::filesystem::path &programFolder) {
  mlir::MLIRContext spare(mlir::MLIRContext::Threading::DISABLED);
  ProgramWriter writer(arch, precision, stages.empty() ? &spare : stages.front()->getContext());
  for (StageOp stage : stages)
    NEB_TRY(writer.addStage(stage));
  return writer.write(programFolder);
}

extern const BackendCompiler kCompiler{
    [](const DeviceTarget &target) -> Status {
      NEB_TRY(findArch(target.variant));
      return {};
    },
    [](const DeviceTarget &target, llvm::ArrayRef<StageOp> stages,
       const std::filesystem::path &folder) {
      return compileStages(*findArch(target.variant), traitsOf(target).precision, stages, folder);
    },
    /*listHostWork=*/nullptr, describeAttention};

} // namespace neb::cuda
