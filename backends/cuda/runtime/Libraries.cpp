#include "backends/cuda/runtime/Libraries.h"

#include <dlfcn.h>
#include <glob.h>

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>
#include <vector>

namespace neb::cuda {
namespace {

std::vector<std::string> listMatches(const std::string &pattern) {
  glob_t found;
  glob(pattern.c_str(), 0, nullptr, &found);
  std::vector<std::string> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

/// The loader's own places, the toolkit's, and where pip or conda puts NVIDIA's libraries beside
/// PyTorch, for each Python whose commands are on PATH.
std::vector<std::string> listFolders() {
  std::vector<std::string> folders = {"", "/usr/local/cuda/lib64/"};
  const char *path = std::getenv("PATH");
  for (auto part : std::views::split(std::string_view(path ? path : ""), ':')) {
    std::string commands(part.begin(), part.end());
    if (!commands.starts_with('/'))
      continue;
    std::ranges::move(listMatches(commands + "/../lib/python3*/*-packages/nvidia/*/lib/"),
                      std::back_inserter(folders));
    folders.push_back(commands + "/../lib/");
  }
  return folders;
}

class Library {
public:
  /// Takes the first that loads, and in which `findFault` finds none.
  explicit Library(const std::vector<std::string> &names,
                   std::string (*findFault)(void *handle) = nullptr) {
    for (const std::string &folder : listFolders())
      for (const std::string &name : names) {
        handle = dlopen((folder + name).c_str(), RTLD_NOW);
        std::string fault = !handle ? dlerror() : findFault ? findFault(handle) : "";
        if (problem.empty() || handle)
          problem = fault;
        if (fault.empty())
          return;
        if (handle)
          dlclose(std::exchange(handle, nullptr));
      }
  }

  template <typename Signature>
  void find(const char *symbol, Signature *&function) {
    function = handle ? reinterpret_cast<Signature *>(dlsym(handle, symbol)) : nullptr;
    if (!function && problem.empty())
      problem = fmt::format("it is too old to have {}", symbol);
  }

  void *handle = nullptr;
  std::string problem; ///< The first.
};

#define NEB_FIND(name, suffix, ...) library.find(#name #suffix, functions.name);

std::string formatVersion(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

/// cuDNN asks the loader for NVRTC by name, as NVRTC does for its own second half. So both must be
/// loaded already, if they lie where the loader does not look.
void loadKernelCompilers() {
  for (const char *name : {"libnvrtc.so.13", "libnvrtc.so.12"}) {
    Library compiler({name});
    std::array<char, PATH_MAX> folder{};
    if (compiler.handle && dlinfo(compiler.handle, RTLD_DI_ORIGIN, folder.data()) == 0)
      for (const std::string &file :
           listMatches(fmt::format("{}/libnvrtc-builtins.so.*", folder.data())))
        dlopen(file.c_str(), RTLD_NOW);
  }
}

std::string findOldDnn(void *handle) {
  constexpr size_t kLeastVersion = 91002;
  auto *tell = reinterpret_cast<size_t (*)()>(dlsym(handle, "cudnnGetVersion"));
  size_t version = tell ? tell() : 0;
  return version < kLeastVersion
             ? fmt::format("it is of version 9.{}.{}", version / 100 % 100, version % 100)
             : "";
}

constexpr const char *kInstallDriver =
    "install NVIDIA's driver, or start the container with `--gpus all`";

} // namespace

Status check(const api::DriverFunctions &driver, int result, std::string_view doing) {
  if (result == 0)
    return {};
  if (result == api::kOutOfMemory)
    return systemFailure("too little memory on the GPU to {}; stop other programs that use it, or "
                         "lower this cloud's `memory`",
                         doing);
  const char *name = nullptr, *text = nullptr;
  driver.cuGetErrorName(result, &name);
  driver.cuGetErrorString(result, &text);
  return systemFailure("CUDA cannot {}: {} ({})", doing, text ? text : "unknown error",
                       name ? name : std::to_string(result));
}

Result<api::DriverFunctions> loadDriver(int leastVersion) {
  Library library({"libcuda.so.1"});
  if (!library.handle)
    return systemFailure("the device \"cuda\" needs NVIDIA's driver, which this machine lacks "
                         "({}); {}",
                         library.problem, kInstallDriver);
  api::DriverFunctions functions;
  NEB_DRIVER_FUNCTIONS(NEB_FIND)
  // An old driver also lacks functions, but its version is the better thing to tell.
  int version = 0;
  if (functions.cuDriverGetVersion && functions.cuDriverGetVersion(&version) == 0 &&
      version < leastVersion)
    return systemFailure(
        "NVIDIA's driver here supports CUDA {}, but this bundle needs {} or later; "
        "update the driver",
        formatVersion(version), formatVersion(leastVersion));
  if (!library.problem.empty())
    return systemFailure("cannot use NVIDIA's driver: {}; update it", library.problem);

  int started = functions.cuInit(0);
  if (started == api::kStubLibrary)
    return systemFailure("the libcuda.so.1 here is the toolkit's stub and no driver; {}",
                         kInstallDriver);
  if (started == api::kNoDevice)
    return systemFailure("NVIDIA's driver finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES");
  NEB_TRY(check(functions, started, "start"));
  return functions;
}

Result<api::BlasFunctions> loadBlas(const api::DriverFunctions &driver) {
  constexpr int kOldest = 12, kLatest = 13;
  int version = 0;
  NEB_TRY(check(driver, driver.cuDriverGetVersion(&version), "tell its version"));
  std::vector<std::string> names;
  for (int major = std::min(version / 1000, kLatest); major >= kOldest; --major)
    names.push_back(fmt::format("libcublas.so.{}", major));
  Library library(names);
  api::BlasFunctions functions;
  NEB_BLAS_FUNCTIONS(NEB_FIND)
  if (!library.problem.empty())
    return systemFailure("cannot load cuBLAS ({}); install it for CUDA {}, or add its folder to "
                         "LD_LIBRARY_PATH",
                         library.problem, std::min(version / 1000, kLatest));
  return functions;
}

Result<api::DnnFunctions> loadDnn() {
  loadKernelCompilers();
  Library library({"libcudnn.so.9"}, findOldDnn);
  api::DnnFunctions functions;
  NEB_CUDNN_FUNCTIONS(NEB_FIND)
  if (!library.problem.empty())
    return systemFailure(
        "cuDNN cannot be loaded ({}); install 9.10.2 or later, or add its folder to "
        "LD_LIBRARY_PATH",
        library.problem);
  return functions;
}

Result<api::NcclFunctions> loadNccl() {
  // Or else NCCL connects for each of its algorithms when that is first used, amid other work.
  setenv("NCCL_RUNTIME_CONNECT", "0", /*replace=*/0);
  Library library({"libnccl.so.2"});
  api::NcclFunctions functions;
  NEB_NCCL_FUNCTIONS(NEB_FIND)
  if (!library.problem.empty())
    return systemFailure("NCCL cannot be loaded ({}); install it, or add its folder to "
                         "LD_LIBRARY_PATH",
                         library.problem);
  return functions;
}

} // namespace neb::cuda
