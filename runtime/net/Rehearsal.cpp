#include "runtime/net/Rehearsal.h"

#include <arpa/inet.h>

#include <filesystem>
#include <fstream>

namespace neb {

bool isLoopback(const Address &address) {
  in_addr number{};
  if (inet_pton(AF_INET, address.host.c_str(), &number) == 1)
    return ntohl(number.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  return address.host == "::1" || address.host == "localhost";
}

std::string identifyLoopback() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  return boot + " " + std::filesystem::read_symlink("/proc/self/ns/net", ignored).string();
}

} // namespace neb
