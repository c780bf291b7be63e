#include "templates/problem.h"

#include <algorithm>

#include "base/error.h"

namespace hotforge {

int ExerciseSetup::copies_for(std::size_t bytes) const {
  if (rotate_bytes == 0) return 1;
  return static_cast<int>(std::clamp<std::size_t>(rotate_bytes / std::max<std::size_t>(bytes, 1) + 1, 2, 64));
}

void ExerciseSetup::expect_room(std::size_t bytes) const {
  if (bytes > max_bytes) {
    fail(ErrorKind::out_of_memory,
         "a search needs over {} MiB, and may take {} MiB of the GPU's free memory; free some, or tune with "
         "`hotforge prewarm`",
         bytes >> 20, max_bytes >> 20);
  }
}

}  // namespace hotforge
