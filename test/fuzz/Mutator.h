// Changes one field, word or line of an input. Debian has no libprotobuf-mutator.
#pragma once

#include "test/fuzz/Target.h"
#include "test/sim/Fixtures.h"

namespace neb::fuzz {

/// New parts are extreme values, or come from `donor`.
std::string mutate(const Form &form, std::string_view input, std::string_view donor, uint64_t seed);

} // namespace neb::fuzz
