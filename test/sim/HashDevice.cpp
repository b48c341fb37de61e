#include "test/sim/HashDevice.h"

#include "support/Random.h"

#include <cmath>
#include <cstring>

namespace neb::sim {
namespace {

class HeapAllocation : public Allocation {
public:
  HeapAllocation(HashDevice &device, size_t bytes)
      : device(device), bytes(bytes), start(new (kAlignment) std::byte[bytes]()) {
    device.peakBytes = std::max(device.peakBytes, device.liveBytes += bytes);
  }
  ~HeapAllocation() override {
    device.liveBytes -= bytes;
    operator delete[](start, kAlignment);
  }
  DeviceAddress address() const override { return start; }

private:
  static constexpr std::align_val_t kAlignment{kTensorAlignment};
  HashDevice &device;
  size_t bytes;
  std::byte *start;
};

uint32_t absorb(uint32_t hash, const void *start, size_t bytes) {
  for (size_t i = 0; i < bytes; ++i)
    hash = deriveKey(hash, static_cast<const uint8_t *>(start)[i]);
  return hash;
}

/// Floats are 4,096 whole numbers from `least` on. Integers span a range that varies, so that
/// packing does too.
void emit(uint32_t hash, const TensorSpec &spec, DeviceAddress target, int least) {
  size_t width = byteWidth(spec.dtype);
  for (int64_t i = 0, count = spec.elements(); i < count; ++i) {
    int64_t integer = int32_t(deriveKey(hash, i)) >> (hash % 32);
    auto real = float(least + deriveKey(hash, i) % 4096);
    std::memcpy(target + i * width,
                spec.dtype == DType::F32 ? static_cast<void *>(&real) : &integer, width);
  }
}

} // namespace

HashDevice::HashDevice(const proto::Bundle &bundle) : bundle(bundle) {
  for (const proto::Graph &graph : bundle.graphs())
    for (const proto::Stage &stage : graph.stages())
      entries.emplace_back(&graph, &stage);
}

Result<std::unique_ptr<Allocation>> HashDevice::allocate(size_t bytes) {
  ++allocations;
  return std::make_unique<HeapAllocation>(*this, bytes);
}

Status HashDevice::upload(std::span<const std::byte> source, DeviceAddress target) {
  std::ranges::copy(source, target);
  return {};
}

Status HashDevice::download(DeviceAddress source, std::span<std::byte> target) {
  std::copy_n(source, target.size(), target.begin());
  return {};
}

Status HashDevice::run(size_t entry, const StageBindings &bindings) {
  auto [graph, stage] = entries.at(entry);
  if (onRun)
    onRun(*stage);
  predictedSeconds += stage->predicted_seconds();
  auto valueSpec = [graph](uint32_t value) { return toSpec(graph->values(int(value))); };
  bool isUpdate = graph->kind() == proto::Graph::UPDATE;
  bool applies = stage->phase() == kApplyPhase;
  // In half of all jobs the loss leaps about, so that only some checkpoints count as healthy.
  int least = bundle.data().seed() % 2 == 0 ? 1 : 4096;

  uint32_t hash = absorb(0, stage->name().data(), stage->name().size());
  for (int i = 0; i < stage->operands_size(); ++i)
    hash = absorb(hash, bindings.arguments[i], valueSpec(stage->operands(i)).bytes());
  for (int i = 0; i < stage->variables_size(); ++i)
    hash = absorb(hash, bindings.variables[i],
                  toSpec(bundle.variables(int(stage->variables(i))).type()).bytes());

  for (int i = 0; i < stage->results_size(); ++i) {
    if (reinterpret_cast<uintptr_t>(bindings.results[i]) % kTensorAlignment != 0)
      return systemFailure("result {} is not aligned", i);
    emit(deriveKey(hash, i), valueSpec(stage->results(i)), bindings.results[i], least);
  }
  for (int i = 0; i < stage->variables_size(); ++i) {
    const proto::Variable &variable = bundle.variables(int(stage->variables(i)));
    TensorSpec spec = toSpec(variable.type());
    bool accumulates = variable.kind() == proto::Variable::ACCUMULATOR;
    bool isState = variable.kind() == proto::Variable::OPTIMIZER_STATE;
    bool changes = applies ? variable.kind() != proto::Variable::BUFFER &&
                                 !variable.name().starts_with("noted")
                           : isState && stage->phase() == kExchangePhase;
    if (accumulates && applies)
      std::memset(bindings.variables[i], 0, spec.bytes());
    else if (accumulates ? !isUpdate : changes)
      emit(deriveKey(~hash, i), spec, bindings.variables[i], least);
  }
  if (!applies)
    return {};
  auto put = [](DeviceAddress target, float value) { std::memcpy(target, &value, sizeof value); };
  if (++updates >= inflatedUpdate.value_or(INT32_MAX))
    put(bindings.results.back(), 1e15);
  if (updates == poisonedUpdate)
    put(bindings.results.back(), NAN);
  for (int i = 0; updates == overflowingUpdate && i < stage->variables_size(); ++i)
    if (bundle.variables(int(stage->variables(i))).kind() == proto::Variable::WEIGHT)
      put(bindings.variables[i], INFINITY);
  return {};
}

} // namespace neb::sim
