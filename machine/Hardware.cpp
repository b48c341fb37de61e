#include "machine/Hardware.h"

#include "backends/HostSpeed.h"
#include "backends/Traits.h"
#include "backends/cpu/Target.h"
#include "backends/cuda/runtime/Gpu.h"
#include "backends/npu/runtime/OpenVino.h"
#include "runtime/checkpoint/JsonFile.h"
#include "runtime/probe/DeviceGauge.h"
#include "support/Cores.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>

namespace neb::machine {
namespace {

namespace fs = std::filesystem;

constexpr int kVersion = 1;

struct Hardware {
  std::string name;
  Json keys; ///< Of a job's `[[cloud]]`.
  uint64_t memoryBytes = 0;
  int cards = 0;               ///< If there are any, the memory is that of the first.
  std::optional<double> speed; ///< Unset if only a probe with a bundle can tell.
};

Result<Hardware> findProcessor() {
  NEB_ASSIGN(cpu::Target target, cpu::findTarget(""));
  double speed = std::round(100 * measureThreadFlops() / kNominalThreadFlops) / 100;
  return Hardware{.name = fmt::format("a processor with {}", target.instructions),
                  .keys = {{"device", "cpu"}, {"target", target.name}},
                  .memoryBytes = availableHostMemory(),
                  .speed = std::max(speed, 0.01)};
}

/// Goes as far as a run would, so that it meets the same faults.
Result<Hardware> findGpu(std::string_view variant) {
  constexpr std::string_view kDoing = "find the GPU";
  NEB_ASSIGN(cuda::api::DriverFunctions driver, cuda::loadDriver(/*leastVersion=*/0));
  int cards = 0, card = 0, major = 0, minor = 0;
  std::array<char, 256> name{};
  auto check = [&](int result) { return cuda::check(driver, result, kDoing); };
  NEB_TRY(check(driver.cuDeviceGetCount(&cards)));
  NEB_TRY(check(driver.cuDeviceGet(&card, 0)));
  NEB_TRY(check(driver.cuDeviceGetName(name.data(), name.size() - 1, card)));
  NEB_TRY(check(driver.cuDeviceGetAttribute(&major, cuda::api::kCapabilityMajor, card)));
  NEB_TRY(check(driver.cuDeviceGetAttribute(&minor, cuda::api::kCapabilityMinor, card)));
  NEB_ASSIGN(cuda::Arch arch,
             variant.empty() ? cuda::bestArchFor(10 * major + minor) : cuda::findArch(variant));
  NEB_ASSIGN(std::shared_ptr<cuda::Gpu> gpu, cuda::Gpu::open(arch, 0));
  NEB_TRY(cuda::loadBlas(driver));
  size_t free = 0, total = 0;
  NEB_TRY(check(driver.cuMemGetInfo(&free, &total)));
  return Hardware{name.data(), {{"device", "cuda"}, {"arch", arch.name}}, free, cards};
}

Result<Hardware> findNpu(std::string_view variant) {
  NEB_ASSIGN(npu::Target target, npu::findTarget(variant));
  NEB_TRY(npu::OpenVino::open(target, usableCores()));
  NEB_ASSIGN(cpu::Target host, cpu::findTarget(""));
  return Hardware{.name = fmt::format("OpenVINO's device {}", target.device),
                  .keys = {{"device", "npu"}, {"target", host.name}},
                  .memoryBytes = availableHostMemory()};
}

/// The bus shows a card whether or not it has a driver.
bool hasNvidiaCard() {
  std::error_code noBus;
  return std::ranges::any_of(fs::directory_iterator("/sys/bus/pci/devices", noBus),
                             [](const fs::path &device) {
                               std::string vendor, kind;
                               std::ifstream(device / "vendor") >> vendor;
                               std::ifstream(device / "class") >> kind;
                               return vendor == "0x10de" && kind.starts_with("0x03");
                             });
}

Result<Hardware> find(std::string_view wanted, std::vector<std::string> &notes) {
  std::string_view device = wanted.substr(0, wanted.find(':'));
  std::string_view variant = wanted.substr(std::min(wanted.size(), device.size() + 1));
  if (device == "cpu")
    return findProcessor();
  if (device == "cuda")
    return findGpu(variant);
  if (device == "npu")
    return findNpu(variant);
  if (!device.empty())
    return badInput("this build of Nebula does not run the device \"{}\"", device);
  Result<Hardware> gpu = findGpu("");
  if (!gpu && hasNvidiaCard())
    notes.push_back("its GPU cannot be used, so it trains on its processor: " +
                    gpu.error().message);
  return gpu ? gpu : findProcessor();
}

} // namespace

Result<std::string> describeHardware(std::string_view wanted) {
  std::vector<std::string> notes;
  NEB_ASSIGN(Hardware found, find(wanted, notes));
  return printJsonFile({{"version", kVersion},
                        {"name", found.name},
                        {"keys", found.keys},
                        {"cores", usableCores()},
                        {"cards", found.cards},
                        {"memory_bytes", found.memoryBytes},
                        {"speed", found.speed ? Json(*found.speed) : Json()},
                        {"notes", notes}});
}

} // namespace neb::machine
