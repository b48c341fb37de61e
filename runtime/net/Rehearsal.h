// A rehearsal's bundles would send data to clouds that it does not trust. They may, for as long as
// all those clouds are processes of one machine.
#pragma once

#include "runtime/format/Settings.h"

#include <string>

namespace neb {

bool isLoopback(const Address &address);

/// Equal for processes that share a loopback interface. A tunnel's two ends have different ones.
std::string identifyLoopback();

} // namespace neb
