#include "backends/npu/compiler/Compile.h"

#include "backends/cpu/compiler/Compile.h"
#include "backends/npu/Program.h"
#include "backends/npu/compiler/Assignment.h"
#include "backends/npu/compiler/Overflows.h"
#include "backends/npu/compiler/Rewrites.h"
#include "backends/npu/compiler/Split.h"
#include "backends/onnx/Export.h"
#include "support/Files.h"
#include "support/Sha256.h"

#include <set>

namespace neb::npu {

/// Completes `call`. Equal graphs share an entry, since OpenVINO takes long to compile each.
static Status addGraph(const Target &target, StageOp stage, format::Part &call,
                       format::Program &program, const std::filesystem::path &folder) {
  prepareGraph(stage);
  auto areGradients = llvm::map_to_vector(
      call.arguments(), [](const format::Place &place) { return place.is_gradient(); });
  call.set_counts_overflows(countOverflows(stage, areGradients));
  if (target.emulatesFp16)
    emulateFp16(stage);
  NEB_ASSIGN(std::vector<std::string> models, onnx_export::exportStage(stage));
  std::string digest = sha256(models.front());
  int entry = static_cast<int>(llvm::find(program.graphs(), digest) - program.graphs().begin());
  if (entry == program.graphs_size()) {
    program.add_graphs(digest);
    NEB_TRY(writeFile(folder / graphFile(entry), models.front()));
  }
  call.set_entry(entry);
  return {};
}

Result<CompiledProgram> compileStages(const Target &target, llvm::ArrayRef<StageOp> stages,
                                      const std::filesystem::path &programFolder,
                                      HostCompiler compileForHost) {
  NEB_TRY(createFolder(programFolder));
  format::Program program;
  program.set_version(kProgramVersion);
  program.set_target(target.name);
  std::vector<Part> hostParts;
  for (StageOp op : stages) {
    format::Stage &stage = *program.add_stages();
    stage.set_name(op.getName().str());
    stage.set_arguments(op.getNumOperands());
    stage.set_results(op.getNumResults());
    stage.set_variables(op.getVariables().size());
    SplitStage split = splitStage(op);
    program.set_scratch_bytes(std::max(program.scratch_bytes(), split.scratchBytes));
    for (Part &part : split.parts) {
      format::Part &call = *stage.add_parts() = part.call;
      if (call.on_host()) {
        call.set_entry(hostParts.size());
        hostParts.push_back(std::move(part));
      } else {
        NEB_TRY(addGraph(target, part.stage(), call, program, programFolder));
      }
    }
  }
  auto hostStages = llvm::map_to_vector(hostParts, [](const Part &part) { return part.stage(); });
  NEB_ASSIGN(CompiledProgram compiled, compileForHost(hostStages, programFolder / kHostFolder));
  NEB_TRY(writeFile(programFolder / kProgramFile, program.SerializeAsString()));
  compiled.scratchBytes += program.scratch_bytes();
  return compiled;
}

std::vector<std::string> listHostWork(llvm::ArrayRef<StageOp> stages) {
  std::set<HostWork> works;
  for (StageOp stage : stages) {
    Assignment assignment(stage);
    for (mlir::Operation &op : assignment.body())
      works.insert(assignment.workOf(&op));
  }
  std::vector<std::string> names;
  for (HostWork work : works)
    if (work != HostWork::None)
      names.push_back(describe(work).str());
  return names;
}

extern const BackendCompiler kCompiler{
    [](const DeviceTarget &target) -> Status {
      NEB_TRY(findTarget(target.variant));
      NEB_TRY(cpu::findTarget(target.target));
      return {};
    },
    [](const DeviceTarget &target, llvm::ArrayRef<StageOp> stages,
       const std::filesystem::path &folder) {
      auto compileForHost = [&](llvm::ArrayRef<StageOp> share, const std::filesystem::path &own) {
        return cpu::compileStages(*cpu::findTarget(target.target), share, own);
      };
      return compileStages(*findTarget(target.variant), stages, folder, compileForHost);
    },
    listHostWork};

} // namespace neb::npu
