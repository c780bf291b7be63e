// Independent jobs on the machine's cores.
#pragma once

#include <cstddef>
#include <functional>

namespace hotforge {

/// The cores that the process may use, up to 32.
int usable_cores();

/// Runs job(0) to job(count - 1) on up to `threads` threads, the caller's among them; by default one for each
/// core that the process may use, up to 32. After a job throws, no more start, and the first exception passes
/// through.
void parallel_for(std::size_t count, const std::function<void(std::size_t)>& job, int threads = 0);

}  // namespace hotforge
