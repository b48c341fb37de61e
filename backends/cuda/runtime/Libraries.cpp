#include "backends/cuda/runtime/Libraries.h"

#include <dlfcn.h>
#include <glob.h>

#include <ranges>
#include <vector>

namespace neb::cuda {
namespace {

/// The loader's own places, the toolkit's, and where pip or conda puts NVIDIA's libraries beside
/// PyTorch, for each Python whose commands are on PATH.
std::vector<std::string> listFolders() {
  std::vector<std::string> folders = {"", "/usr/local/cuda/lib64/"};
  const char *path = std::getenv("PATH");
  for (auto part : std::views::split(std::string_view(path ? path : ""), ':')) {
    std::string commands(part.begin(), part.end());
    if (!commands.starts_with('/'))
      continue;
    glob_t found;
    glob((commands + "/../lib/python3*/*-packages/nvidia/*/lib/").c_str(), 0, nullptr, &found);
    folders.insert(folders.end(), found.gl_pathv, found.gl_pathv + found.gl_pathc);
    globfree(&found);
    folders.push_back(commands + "/../lib/");
  }
  return folders;
}

class Library {
public:
  /// Takes the first that loads.
  explicit Library(const std::vector<std::string> &names) {
    for (const std::string &folder : listFolders())
      for (const std::string &name : names) {
        handle = dlopen((folder + name).c_str(), RTLD_NOW);
        if (handle) {
          problem.clear();
          return;
        }
        if (problem.empty())
          problem = dlerror();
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
  constexpr size_t kLeastVersion = 91002;
  // cuDNN asks the loader for this by name, so it must be there already if it lies elsewhere.
  for (const char *compiler : {"libnvrtc.so.13", "libnvrtc.so.12"})
    std::ignore = Library({compiler});
  Library library({"libcudnn.so.9"});
  api::DnnFunctions functions;
  NEB_CUDNN_FUNCTIONS(NEB_FIND)
  if (!library.problem.empty())
    return systemFailure("cuDNN 9 cannot be loaded ({}); install it, or add its folder to "
                         "LD_LIBRARY_PATH",
                         library.problem);
  if (size_t version = functions.cudnnGetVersion(); version < kLeastVersion)
    return systemFailure("cuDNN is of version 9.{}.{}; install 9.10.2 or later",
                         version / 100 % 100, version % 100);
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
