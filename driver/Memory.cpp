#include "driver/Memory.h"

#include "backends/Compilers.h"
#include "bundle/CloudProgram.h"
#include "runtime/engine/Memory.h"
#include "runtime/format/Layout.h"
#include "support/Files.h"

namespace neb {

Status checkMemory(const job::Job &job, const bundle::Plan &plan) {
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
      "{}: cloud \"{}\" needs about {}, which is {} more than its memory{}; add memory, "
      "devices or clouds, train fewer weights (freeze, lora), shorten the rows, or {}",
      job.where(fmt::format("cloud.{}.memory", fullest)), cloud.name,
      formatBytes(*cloud.memoryBytes + most), formatBytes(most),
      total > most ? fmt::format(", and all devices lack {}", formatBytes(total)) : "",
      job.train.dataParallel ? "use a pipeline, which holds no updates to exchange"
                             : "leave the cuts and micro-batches to the planner");
}

Status generateCode(bundle::Compilation &compilation, proto::Bundle &bundle,
                    const std::filesystem::path &folder) {
  const job::Job &job = compilation.job;
  const job::Cloud &cloud = job.clouds[bundle.cloud()];
  bundle::CloudProgram program(*compilation.module, cloud.name);
  bool mayNarrow = findOp<ScheduleOp>(*compilation.module).choosesWindows();
  for (auto [index, stages, device] :
       llvm::enumerate(program.stages(), compilation.plan.clouds[bundle.cloud()].devices)) {
    std::filesystem::path programFolder = folder / Layout(bundle).programFolder(index);
    NEB_TRY(createFolder(programFolder));
    NEB_ASSIGN(CompiledProgram code, compileStages(job.targetOf(cloud), stages, programFolder));
    for (;; --device.inFlight) {
      if (index == 0)
        bundle.set_in_flight(device.inFlight);
      if (bundle.in_flight_by_device_size() > 0)
        bundle.set_in_flight_by_device(int(index), device.inFlight);
      device.compiledMemoryBytes = plannedTensorBytes(bundle)[index] + code.scratchBytes;
      if (!cloud.memoryBytes || device.compiledMemoryBytes <= cloud.memoryBytes || !mayNarrow ||
          device.inFlight == 1)
        break;
    }
  }
  return checkMemory(job, compilation.plan);
}

} // namespace neb
