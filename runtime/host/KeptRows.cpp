// A row is known by its stage and the digest of its operands. So one that comes in another bucket
// is computed again, as it must be: its sums might be taken in another order there.
#include "runtime/host/KeptRows.h"

#include "runtime/format/Layout.h"
#include "runtime/log/Log.h"
#include "support/Files.h"
#include "support/Sha256.h"
#include "support/Units.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <numeric>

namespace neb {
namespace {

/// Checkpoints need the disk more.
constexpr uint64_t kShareOfFreeDisk = 4;

struct FrozenStage {
  size_t rows = 0;
  uint64_t rowsInData = 0;
  std::vector<size_t> operandBytes, resultBytes; ///< Of one row.
};

class KeepingDevice final : public Device {
public:
  KeepingDevice(std::unique_ptr<Device> device, std::map<size_t, FrozenStage> stages,
                std::filesystem::path folder)
      : device(std::move(device)), stages(std::move(stages)), folder(std::move(folder)) {}

  Result<std::unique_ptr<Allocation>> allocate(size_t bytes) override {
    return device->allocate(bytes);
  }
  Status upload(std::span<const std::byte> source, DeviceAddress target) override {
    return device->upload(source, target);
  }
  Status download(DeviceAddress source, std::span<std::byte> target) override {
    return device->download(source, target);
  }
  size_t scratchBytes() const override { return device->scratchBytes(); }
  std::optional<uint64_t> memoryBytes() const override { return device->memoryBytes(); }
  bool isHostMemory() const override { return device->isHostMemory(); }
  std::optional<uint64_t> peakMemoryBytes() const override { return device->peakMemoryBytes(); }
  Result<std::unique_ptr<CardCollectives>> join(const DeviceGroup &group) override {
    return device->join(group);
  }

  Status run(size_t entry, const StageBindings &bindings) override {
    auto found = stages.find(entry);
    if (found == stages.end())
      return device->run(entry, bindings);
    const FrozenStage &stage = found->second;
    std::vector<std::string> keys;
    for (size_t row = 0; row < stage.rows; ++row) {
      Sha256 digest;
      digest.update(fmt::format("{} ", entry));
      for (size_t i = 0; i < stage.operandBytes.size(); ++i)
        digest.update(rowOf(bindings.arguments[i], stage.operandBytes[i], row));
      keys.push_back(digest.finish());
    }
    if (recall(stage, keys, bindings))
      return {};
    NEB_TRY(device->run(entry, bindings));
    if (Status kept = keep(stage, keys, bindings); !kept) {
      logInfo("every epoch computes the frozen layers, since {}", kept.error().message);
      stages.clear();
      offsets.clear();
      file = Descriptor();
    }
    return {};
  }

private:
  static std::span<std::byte> rowOf(DeviceAddress tensor, size_t bytes, size_t row) {
    return {tensor + row * bytes, bytes};
  }

  bool recall(const FrozenStage &stage, std::span<const std::string> keys,
              const StageBindings &bindings) {
    if (!std::ranges::all_of(keys, [&](const std::string &key) { return offsets.contains(key); }))
      return false;
    for (size_t row = 0; row < keys.size(); ++row) {
      off_t offset = offsets.at(keys[row]);
      for (size_t i = 0; i < stage.resultBytes.size(); ++i) {
        std::span<std::byte> bytes = rowOf(bindings.results[i], stage.resultBytes[i], row);
        if (pread(file.get(), bytes.data(), bytes.size(), offset) != std::ssize(bytes))
          return false;
        offset += std::ssize(bytes);
      }
    }
    if (!std::exchange(hasRecalled, true))
      logInfo("reusing the frozen layers' output");
    return true;
  }

  Status keep(const FrozenStage &stage, std::span<const std::string> keys,
              const StageBindings &bindings) {
    uint64_t ofRow = std::reduce(stage.resultBytes.begin(), stage.resultBytes.end());
    uint64_t expected = std::max(size, stage.rowsInData * (size + ofRow) / (offsets.size() + 1));
    struct statfs disk = {};
    if (statfs(folder.c_str(), &disk) != 0 || disk.f_type == TMPFS_MAGIC ||
        expected > (size + disk.f_bavail * disk.f_bsize) / kShareOfFreeDisk)
      return systemFailure("{} has no disk to spare for {} of their output", folder.string(),
                           formatBytes(expected));
    if (!file) {
      std::string name = folder / ".rows-XXXXXX";
      file = Descriptor(mkostemp(name.data(), O_CLOEXEC));
      if (!file || unlink(name.c_str()) != 0)
        return systemFailure("{} takes no file: {}", folder.string(), lastSystemError());
      logInfo("keeping the frozen layers' output, about {}, in a nameless file of {}",
              formatBytes(expected), folder.string());
    }
    for (size_t row = 0; row < keys.size(); ++row) {
      if (!offsets.try_emplace(keys[row], size).second)
        continue;
      for (size_t i = 0; i < stage.resultBytes.size(); size += stage.resultBytes[i++])
        if (!file.writeAt(size, rowOf(bindings.results[i], stage.resultBytes[i], row)))
          return systemFailure("their output cannot be written: {}", lastSystemError());
    }
    return {};
  }

  std::unique_ptr<Device> device;
  std::map<size_t, FrozenStage> stages; ///< By entry.
  std::filesystem::path folder;
  Descriptor file;
  uint64_t size = 0;
  std::unordered_map<std::string, uint64_t> offsets;
  bool hasRecalled = false;
};

} // namespace

std::unique_ptr<Device> keepRows(std::unique_ptr<Device> device, const proto::Bundle &bundle,
                                 const RunSettings &settings, const std::filesystem::path &folder) {
  std::map<size_t, FrozenStage> stages;
  for (const proto::Graph &graph : bundle.graphs())
    for (const proto::Stage &stage : graph.stages()) {
      const proto::Data &data = dataSet(bundle, graph.data());
      bool rowsReturn =
          double(settings.steps) * data.batch_size() >= 1.5 * double(data.train().rows());
      if (!stage.frozen() || stage.device() != 0 || !rowsReturn || graph.rows() == 0)
        continue;
      FrozenStage &frozen = stages[stage.entry()] = {graph.rows(), data.train().rows()};
      auto bytesOfRow = [&](uint32_t value) {
        return toSpec(graph.values(int(value))).bytes() / graph.rows();
      };
      std::ranges::transform(stage.operands(), std::back_inserter(frozen.operandBytes), bytesOfRow);
      std::ranges::transform(stage.results(), std::back_inserter(frozen.resultBytes), bytesOfRow);
    }
  // A replica sees other rows in every epoch.
  if (stages.empty() || !device->isHostMemory() || Layout(bundle).replicas > 1)
    return device;
  return std::make_unique<KeepingDevice>(std::move(device), std::move(stages), folder);
}

} // namespace neb
