#include "backends/npu/runtime/Library.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <vector>

namespace neb::npu {
namespace {

namespace fs = std::filesystem;

constexpr const char *kLibrary = "libopenvino_c.so";
constexpr const char *kPlaceVariable = "NEBULA_OPENVINO";

/// The last entry of `folder` whose name starts with `start`. A wheel has no unversioned link.
std::optional<fs::path> findEntry(const fs::path &folder, std::string_view start,
                                  const fs::path &inside = {}) {
  std::optional<fs::path> found;
  std::error_code absent;
  for (const fs::directory_entry &entry : fs::directory_iterator(folder, absent)) {
    fs::path path = inside.empty() ? entry.path() : entry.path() / inside;
    if (entry.path().filename().string().starts_with(start) && fs::exists(path, absent))
      found = std::max(found.value_or(path), path);
  }
  return found;
}

/// `place` is the library's folder, a prefix such as /usr, or a Python environment.
std::optional<fs::path> findLibrary(const fs::path &place) {
  std::vector<fs::path> folders = {place, place / "lib", place / "runtime/lib/intel64"};
  for (const char *packages : {"site-packages", "dist-packages"})
    if (auto wheel = findEntry(place / "lib", "python3", fs::path(packages) / "openvino/libs"))
      folders.push_back(*wheel);
  for (const fs::path &folder : folders)
    if (std::optional<fs::path> library = findEntry(folder, kLibrary))
      return library;
  return std::nullopt;
}

std::vector<fs::path> listUsualPlaces() {
  std::vector<fs::path> places;
  for (const char *variable : {"VIRTUAL_ENV", "CONDA_PREFIX"})
    if (const char *value = std::getenv(variable); value && *value)
      places.emplace_back(value);
  std::error_code unknown;
  fs::path commands = fs::read_symlink("/proc/self/exe", unknown).parent_path();
  // In a build folder, `python` links to the environment of the `nebula` command.
  if (commands.filename() == "bin")
    places.insert(places.end(), {commands.parent_path(), commands.parent_path() / "python"});
  if (const char *home = std::getenv("HOME"); home && *home)
    places.push_back(fs::path(home) / ".local");
  places.emplace_back("/usr/local");
  return places;
}

Result<void *> open(const fs::path &library) {
  void *handle = dlopen(fs::absolute(library).c_str(), RTLD_NOW);
  if (!handle)
    return systemFailure("cannot load OpenVINO: {}", dlerror());
  return handle;
}

} // namespace

Result<void *> loadOpenVino() {
  if (const char *place = std::getenv(kPlaceVariable); place && *place) {
    if (std::optional<fs::path> library = findLibrary(place))
      return open(*library);
    return badInput("the npu device needs OpenVINO, but {} names {}, which has no {}",
                    kPlaceVariable, place, kLibrary);
  }
  if (void *handle = dlopen(kLibrary, RTLD_NOW))
    return handle;
  for (const fs::path &place : listUsualPlaces())
    if (std::optional<fs::path> library = findLibrary(place))
      return open(*library);
  return badInput(
      "the npu device needs OpenVINO, and {} was not found; run `pip install openvino`, "
      "and set {} to that Python environment's folder",
      kLibrary, kPlaceVariable);
}

} // namespace neb::npu
