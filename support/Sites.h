// Which data-parallel site adds up what. The compiler builds on this, and the runtime must know it
// to tell whether some sites can go on without the others.
#pragma once

#include <cstddef>

namespace neb {

/// Up to three sites each send their updates to all. More share out the adding.
constexpr bool sharesAdding(size_t sites) { return sites > 3; }

/// The site that does the adding of `site` while that is away.
constexpr size_t standInOf(size_t site, size_t sites) { return (site + 1) % sites; }

} // namespace neb
