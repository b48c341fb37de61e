#include "runtime/engine/StageRun.h"

#include "runtime/engine/Packing.h"
#include "support/Codec.h"
#include "support/TensorNames.h"

#include <cstring>

namespace neb {
namespace {

float settingInput(const LocalCloud &cloud, const StageRun &run, std::string_view name) {
  if (std::optional<size_t> link = findAdaptiveLink(cloud.bundle, name))
    return quantizerStep(int(run.codecBits[*link]));
  if (name.starts_with(kIsAwayPrefix))
    return cloud.away.contains(*findCloud(cloud.bundle, name.substr(kIsAwayPrefix.size())));
  if (name == kIsLastStepInput)
    return run.step == cloud.settings.steps;
  if (name == kLearningRateInput)
    return float(cloud.settings.learningRateAt(run.step));
  return name == kClipNormInput ? float(cloud.settings.clipNorm) : float(run.step);
}

Status uploadOperands(const LocalCloud &cloud, Device &device, StageRun &run) {
  Firing &firing = run.firing;
  const proto::Graph &graph = *firing.graph->graph;
  const auto &data = graph.kind() == proto::Graph::EVAL ? cloud.evalData : cloud.trainData;
  for (uint32_t index : firing.inputs) {
    const ValuePlan &value = firing.graph->values[index];
    std::vector<std::byte> bytes(value.spec.bytes());
    if (run.batch && !value.input->name().starts_with(kCodecStepPrefix)) {
      DataName source = resolveDataName(cloud.bundle, graph, value.input->name());
      data.at(source.data).load(*run.batch, source.name, value.spec, bytes);
    } else {
      float setting = settingInput(cloud, run, value.input->name());
      std::memcpy(bytes.data(), &setting, sizeof setting);
    }
    NEB_TRY(device.upload(bytes, firing.address(index)));
  }
  for (auto &[index, tensor] : firing.received) {
    const ValuePlan &value = firing.graph->values[index];
    NEB_ASSIGN(std::string bytes, isSilent(*value.receive, cloud.away)
                                      ? Result<std::string>(std::string(value.spec.bytes(), '\0'))
                                      : unpack(value.spec, std::move(tensor)));
    NEB_TRY(device.upload(asBytes(bytes), firing.address(index)));
  }
  return {};
}

Status copyBetweenDevices(const LocalCloud &cloud, const Firing &firing) {
  const proto::Stage &stage = *firing.stage->stage;
  auto rangesOf = [&](const auto &values) {
    Ranges ranges;
    for (uint32_t value : values)
      ranges.push_back({firing.address(value), firing.graph->values[value].spec.bytes()});
    return ranges;
  };
  return cloud.cluster->copy(
      cloud.layout.rankOf(firing.replica, stage.copies_from()), rangesOf(stage.operands()),
      cloud.layout.rankOf(firing.replica, stage.device()), rangesOf(stage.results()));
}

Status runOnDevice(const LocalCloud &cloud, Device &device, const Firing &firing) {
  const proto::Stage &stage = *firing.stage->stage;
  std::vector<DeviceAddress> arguments, results, variables;
  for (uint32_t operand : stage.operands())
    arguments.push_back(firing.address(operand));
  for (uint32_t result : stage.results())
    results.push_back(firing.address(result));
  for (uint32_t variable : stage.variables())
    variables.push_back(stage.sliced() ? cloud.variables.slice(variable, firing.replica)
                                       : cloud.variables.range(variable, firing.replica).start);
  Status status = device.run(stage.entry(), {arguments, results, variables});
  if (!status)
    status.error().message = fmt::format("stage {}: {}", stage.name(), status.error().message);
  return status;
}

Status downloadResults(const LocalCloud &cloud, Device &device, StageRun &run) {
  const Firing &firing = run.firing;
  auto download = [&](uint32_t value) -> Result<std::string> {
    std::string bytes(firing.graph->values[value].spec.bytes(), '\0');
    NEB_TRY(device.download(firing.address(value), std::as_writable_bytes(std::span(bytes))));
    return bytes;
  };
  for (const auto &[peer, transfers] : firing.stage->sends) {
    proto::Tensors &message =
        *run.messages.emplace_back(peer, proto::Envelope()).second.mutable_tensors();
    message.set_task(firing.task);
    if (firing.graph->graph->delay() > 0)
      message.set_delayed_graph(firing.graph->index);
    for (const proto::Transfer *transfer : transfers) {
      if (isSilent(*transfer, cloud.away))
        continue;
      NEB_ASSIGN(std::string bytes, download(transfer->value()));
      proto::Tensor &tensor = *message.add_tensors();
      tensor = pack(firing.graph->values[transfer->value()].spec.dtype, std::move(bytes));
      tensor.set_transfer(transfer->id());
    }
    if (message.tensors().empty())
      run.messages.pop_back();
  }
  for (const proto::Output *output : firing.stage->outputs) {
    NEB_ASSIGN(std::string bytes, download(output->value()));
    run.outputs.push_back(
        {output->name(), &firing.graph->values[output->value()].spec, std::move(bytes)});
  }
  return {};
}

} // namespace

float OutputTensor::scalar() const {
  float value = 0;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

Status StageRun::execute(const LocalCloud &cloud) {
  const proto::Stage *stage = firing.stage->stage;
  bool isTraced = cloud.trace && stage;
  Trace::Time start = isTraced ? Trace::Time::clock::now() : Trace::Time();
  size_t rank = cloud.layout.rankOf(firing.replica, firing.stage->device);
  Device &device = *cloud.devices[rank];
  NEB_TRY(uploadOperands(cloud, device, *this));
  if (stage)
    NEB_TRY(stage->has_copies_from() ? copyBetweenDevices(cloud, firing)
                                     : runOnDevice(cloud, device, firing));
  // The replicas' updates give the same results, and the first speaks for all.
  if (batch || firing.replica == 0)
    NEB_TRY(downloadResults(cloud, device, *this));
  if (isTraced)
    cloud.trace->record({rank == 0 ? "compute" : fmt::format("rank {}", rank), "stage",
                         fmt::format("{} ({})", stage->name(), stage->phase()), start,
                         Trace::Time::clock::now()},
                        {{"step", step}, {"micro_batch", firing.position}, {"task", firing.task}});
  return {};
}

} // namespace neb
