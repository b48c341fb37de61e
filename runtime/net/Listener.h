// Opens a cloud's one port.
#pragma once

#include "runtime/net/TcpTransport.h"
#include "support/Files.h"

namespace neb {

/// The listening socket that `options` ask for, or no descriptor if they ask for none.
Result<Descriptor> openListener(const NetworkOptions &options);

} // namespace neb
