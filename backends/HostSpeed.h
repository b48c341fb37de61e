// How fast this machine's processor trains.
#pragma once

namespace neb {

/// What one thread reaches in oneDNN's matrix products. It takes the best of many short
/// ones, in the thread's own time, so that other work disturbs it little.
double measureThreadFlops();

} // namespace neb
