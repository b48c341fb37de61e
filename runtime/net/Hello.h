// What two clouds must agree on before anything else crosses their link.
#pragma once

#include "runtime/format/Bundle.pb.h"
#include "runtime/format/Settings.h"
#include "runtime/format/Wire.pb.h"

#include <optional>

namespace neb {

proto::Hello helloOf(const proto::Bundle &bundle, const RunSettings &settings);

/// What the other end would have to change, if anything.
std::optional<std::string> findMismatch(const proto::Hello &ours, const proto::Hello &theirs);

} // namespace neb
