#include "test/sim/Fixtures.h"

#include "support/Files.h"

#include <unistd.h>

namespace neb::sim {

namespace fs = std::filesystem;

ScratchFolder::ScratchFolder() {
  fs::path parent = access("/dev/shm", W_OK) == 0 ? "/dev/shm" : fs::temp_directory_path();
  std::string pattern = parent / "nebula-test-XXXXXX";
  if (!mkdtemp(pattern.data()))
    throw std::runtime_error(lastSystemError());
  path = pattern;
}

ScratchFolder::~ScratchFolder() { fs::remove_all(path); }

} // namespace neb::sim
