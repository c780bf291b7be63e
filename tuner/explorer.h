// The order in which to try a space that is too large to try whole.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "hotforge/config.h"

namespace hotforge::tuner {

/// Best-first local search with random restarts. At first half, and later three in four, are neighbours of
/// the fastest so far, which differ from it in one setting. The rest are random, but start with the first
/// config. Left to run, it gives every config once. The same times give the same order.
class Explorer {
 public:
  /// The configs have the same settings.
  explicit Explorer(std::span<const Config> configs);

  /// Up to `count` indices that it has neither given nor been told of. Empty once there are none.
  std::vector<std::size_t> next(std::size_t count);
  /// `time_us` is infinite for one that lost.
  void tell(std::size_t index, double time_us);

 private:
  /// How many steps apart two configs' values are, if they differ in exactly one setting; otherwise 0.
  [[nodiscard]] int steps_between(std::size_t a, std::size_t b) const;
  void take(std::size_t index, std::vector<std::size_t>& batch);
  void take_neighbours(std::size_t count, std::vector<std::size_t>& batch);

  /// For each setting and config, its value's rank among that setting's.
  std::vector<std::vector<int>> ranks_;
  std::vector<bool> taken_;
  std::size_t taken_count_ = 0;
  /// Those that the random sample has yet to reach, last first.
  std::vector<std::size_t> shuffled_;
  /// Timed configs that may have untried neighbours, as (time, index).
  std::vector<std::pair<double, std::size_t>> centres_;
};

}  // namespace hotforge::tuner
