// Keeps what a frozen stage gives for each row, so that later epochs need not compute it.
#pragma once

#include "runtime/device/Device.h"
#include "runtime/format/Bundle.pb.h"
#include "runtime/format/Settings.h"

namespace neb {

/// Returns a device that does so in a nameless file in `folder`, or `device` itself if the run
/// would gain nothing. It gives the same bits, so the engine need not know, and nothing need be
/// saved.
std::unique_ptr<Device> keepRows(std::unique_ptr<Device> device, const proto::Bundle &bundle,
                                 const RunSettings &settings, const std::filesystem::path &folder);

} // namespace neb
