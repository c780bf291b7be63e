#include "tuner/explorer.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace hotforge::tuner {
namespace {

constexpr std::size_t kFirstSample = 24;

std::vector<int> ranks_of(std::span<const Config> configs, std::string_view setting) {
  // Shorter first puts numbers in their order.
  std::vector<std::pair<std::size_t, std::string_view>> values;
  for (const Config& config : configs) {
    const std::string_view value = config.find(setting).value_or("");
    values.emplace_back(value.size(), value);
  }
  auto sorted = values;
  std::ranges::sort(sorted);
  sorted.erase(std::unique(sorted.begin(), sorted.end()), sorted.end());
  std::vector<int> ranks;
  ranks.reserve(values.size());
  for (const auto& value : values)
    ranks.push_back(static_cast<int>(std::ranges::lower_bound(sorted, value) - sorted.begin()));
  return ranks;
}

}  // namespace

Explorer::Explorer(std::span<const Config> configs) : taken_(configs.size()), shuffled_(configs.size()) {
  for (const auto& [setting, value] : configs.front().entries()) ranks_.push_back(ranks_of(configs, setting));
  std::iota(shuffled_.rbegin(), shuffled_.rend(), 0);
  std::shuffle(shuffled_.begin(), shuffled_.end() - 1, std::mt19937(configs.size()));
}

std::vector<std::size_t> Explorer::next(std::size_t count) {
  std::vector<std::size_t> batch;
  take_neighbours(taken_count_ < kFirstSample ? count / 2 : count - count / 4, batch);
  for (; batch.size() < count && !shuffled_.empty(); shuffled_.pop_back()) take(shuffled_.back(), batch);
  return batch;
}

void Explorer::tell(std::size_t index, double time_us) {
  taken_count_ += taken_[index] ? 0 : 1;
  taken_[index] = true;
  if (std::isfinite(time_us)) centres_.emplace_back(time_us, index);
}

int Explorer::steps_between(std::size_t a, std::size_t b) const {
  int steps = 0;
  for (const std::vector<int>& ranks : ranks_) {
    if (ranks[a] == ranks[b]) continue;
    if (steps != 0) return 0;
    steps = std::abs(ranks[a] - ranks[b]);
  }
  return steps;
}

void Explorer::take(std::size_t index, std::vector<std::size_t>& batch) {
  if (taken_[index]) return;
  taken_[index] = true;
  ++taken_count_;
  batch.push_back(index);
}

void Explorer::take_neighbours(std::size_t count, std::vector<std::size_t>& batch) {
  std::ranges::sort(centres_, std::greater());
  while (batch.size() < count && !centres_.empty()) {
    std::vector<std::pair<int, std::size_t>> near;
    for (std::size_t i = 0; i < taken_.size(); ++i) {
      if (const int steps = taken_[i] ? 0 : steps_between(centres_.back().second, i))
        near.emplace_back(steps, i);
    }
    // Steps of 1, 2, 4 and so on come first, so that a long list of values is crossed quickly.
    std::ranges::sort(near, {},
                      [](const auto& each) { return std::pair((each.first & (each.first - 1)) != 0, each); });
    if (near.size() <= count - batch.size()) centres_.pop_back();
    near.resize(std::min(near.size(), count - batch.size()));
    for (const auto& [steps, index] : near) take(index, batch);
  }
}

}  // namespace hotforge::tuner
