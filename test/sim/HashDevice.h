// A device whose stages hash all that they are given, so that one wrong, stale or misordered byte
// anywhere changes the final weights.
#pragma once

#include "runtime/device/Device.h"
#include "runtime/format/BundleFile.h"

#include <functional>
#include <optional>

namespace neb::sim {

/// The UPDATE stage of this phase changes the weights and the optimizer's state.
constexpr const char *kApplyPhase = "apply";
/// Those of this one change only the optimizer's state, as a codec does its residual.
constexpr const char *kExchangePhase = "exchange";

class HashDevice : public Device {
public:
  explicit HashDevice(const proto::Bundle &bundle);

  Result<std::unique_ptr<Allocation>> allocate(size_t bytes) override;
  Status upload(std::span<const std::byte> source, DeviceAddress target) override;
  Status download(DeviceAddress source, std::span<std::byte> target) override;
  Status run(size_t entry, const StageBindings &bindings) override;

  size_t allocations = 0;
  size_t liveBytes = 0, peakBytes = 0;
  double predictedSeconds = 0; ///< Of all the stages that it has run.
  /// The update that runs as the this-many-th gives NaN as its loss.
  std::optional<int> poisonedUpdate;
  /// From this one on, the loss is finite but far too high.
  std::optional<int> inflatedUpdate;
  /// This one leaves a weight infinite, with a loss that does not show it.
  std::optional<int> overflowingUpdate;
  int updates = 0;
  std::function<void(const proto::Stage &)> onRun;

private:
  const proto::Bundle &bundle;
  std::vector<std::pair<const proto::Graph *, const proto::Stage *>> entries;
};

} // namespace neb::sim
