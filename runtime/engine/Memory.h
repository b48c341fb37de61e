// What a bundle takes of its devices' memory, known without running it.
#pragma once

#include "runtime/format/Bundle.pb.h"

#include <vector>

namespace neb {

/// For each device of the bundle's cloud, the most bytes that the engine allocates on it in one
/// replica: the variables, and every block pool at its fullest. A backend's scratch memory is
/// further to this. The bundle must pass `checkBundle`.
std::vector<size_t> plannedTensorBytes(const proto::Bundle &bundle);

} // namespace neb
