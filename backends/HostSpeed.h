// How fast this machine's processor trains.
#pragma once

namespace neb {

/// What one thread keeps up in the CPU backend's matrix products while another does the same. It
/// takes half a second, and counts the threads' own time, so that other work disturbs it little.
double measureThreadFlops();

} // namespace neb
