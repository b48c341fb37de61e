#include "backends/Traits.h"

#include <array>

#define NEB_BACKEND(name)                                                                          \
  namespace neb::name {                                                                            \
  extern const Backend kBackend;                                                                   \
  }
#include "backends/Backends.def"

namespace neb {

std::span<const Backend *const> listBackends() {
  static constexpr std::array kAll{
#define NEB_BACKEND(name) &name::kBackend,
#include "backends/Backends.def"
  };
  return kAll;
}

const Backend *findBackend(std::string_view name) {
  for (const Backend *backend : listBackends())
    if (name.empty() || backend->name == name)
      return backend;
  return nullptr;
}

} // namespace neb
