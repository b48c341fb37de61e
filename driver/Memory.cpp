#include "driver/Memory.h"

#include "backends/Compilers.h"
#include "bundle/Bundle.h"
#include "passes/schedule/Footprint.h"
#include "runtime/engine/Memory.h"
#include "runtime/format/Layout.h"
#include "support/Files.h"

#include <llvm/ADT/ScopeExit.h>
#include <llvm/Support/FileSystem.h>

namespace neb {

/// Generated code may take this much more than its stages' estimate, and their working memory
/// again.
constexpr double kMostUnforeseenBytes = 1e6;

Result<llvm::StringMap<int64_t>> fitTightDevices(const bundle::Compilation &compilation) {
  const job::Job &job = compilation.job;
  mlir::ModuleOp module = *compilation.module;
  llvm::StringMap<Footprint> footprints = measureFootprints(module);
  llvm::StringMap<int64_t> compiled;
  for (auto [id, cloud] : llvm::enumerate(job.clouds)) {
    bundle::CloudProgram program(module, cloud.name);
    for (auto [index, name, stages] : llvm::enumerate(program.deviceNames(), program.stages())) {
      auto device = module.lookupSymbol<DeviceOp>(name);
      const Footprint &footprint = footprints[name];
      double room = cloud.memoryBytes
                        ? *cloud.memoryBytes - footprint.bytesFor(*device.getInFlight())
                        : HUGE_VAL;
      if (room < -footprint.workingBytes || room > kMostUnforeseenBytes + footprint.workingBytes)
        continue;
      llvm::SmallString<64> folder;
      if (std::error_code error = llvm::sys::fs::createUniqueDirectory("nebula", folder))
        return systemFailure("cannot make a temporary folder: {}", error.message());
      llvm::scope_exit cleanUp([&] { std::ignore = removeAll(folder.c_str()); });
      NEB_ASSIGN(CompiledProgram code, compileStages(job.targetOf(cloud), stages, folder.c_str()));
      for (;; device.setInFlight(*device.getInFlight() - 1)) {
        compiled[name] =
            plannedTensorBytes(bundle::describeCloud(compilation, id))[index] + code.scratchBytes;
        if (compiled[name] <= cloud.memoryBytes || device.getInFlight() == 1 ||
            !findOp<ScheduleOp>(module).choosesWindows())
          break;
      }
    }
  }
  return compiled;
}

Status checkMemory(const job::Job &job, const bundle::Plan &plan,
                   std::string_view fittingSettings) {
  job::CloudId fullest = 0;
  int64_t most = 0, total = 0;
  for (auto [id, spec, cloud] : llvm::enumerate(job.clouds, plan.clouds)) {
    for (const bundle::Plan::Device &device : cloud.devices) {
      int64_t bytes = device.compiledMemoryBytes.value_or(device.memoryBytes);
      int64_t over = std::max<int64_t>(0, bytes - spec.memoryBytes.value_or(bytes));
      total += over;
      if (over > most)
        std::tie(fullest, most) = std::pair(id, over);
    }
  }
  if (most == 0)
    return {};
  const job::Cloud &cloud = job.clouds[fullest];
  return badInput(
      "{}: cloud \"{}\" needs about {}, which is {} more than {}{}; {}add memory, "
      "devices or clouds, train fewer weights (freeze, lora), shorten the rows, or {}",
      job.where(fmt::format("cloud.{}.memory", fullest)), cloud.name,
      formatBytes(*cloud.memoryBytes + most), formatBytes(most),
      cloud.isMemoryAssumed ? "the usual card of its arch has (state `memory` if yours has more)"
                            : "its memory",
      total > most ? fmt::format(", and all devices lack {}", formatBytes(total)) : "",
      fittingSettings.empty() ? "" : fmt::format("it fits with {}; or else ", fittingSettings),
      job.train.dataParallel && job.clouds.size() > 1
          ? "use a pipeline, which holds no updates to exchange"
          : "leave any cuts, micro-batches and [plan] keys to the planner");
}

Status generateCode(bundle::Compilation &compilation, const proto::Bundle &bundle,
                    const std::filesystem::path &folder) {
  const job::Job &job = compilation.job;
  const job::Cloud &cloud = job.clouds[bundle.cloud()];
  bundle::CloudProgram program(*compilation.module, cloud.name);
  for (auto [index, stages, tensorBytes, device] :
       llvm::enumerate(program.stages(), plannedTensorBytes(bundle),
                       compilation.plan.clouds[bundle.cloud()].devices)) {
    std::filesystem::path programFolder = folder / Layout(bundle).programFolder(index);
    NEB_TRY(createFolder(programFolder));
    NEB_ASSIGN(CompiledProgram code, compileStages(job.targetOf(cloud), stages, programFolder));
    device.compiledMemoryBytes = tensorBytes + code.scratchBytes;
  }
  return checkMemory(job, compilation.plan);
}

} // namespace neb
