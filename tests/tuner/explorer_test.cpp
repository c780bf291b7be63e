// The order of a search in a large space.
#include "tuner/explorer.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

namespace hotforge::tuner {
namespace {

std::vector<Config> space_of(const std::vector<int>& sizes) {
  std::vector<Config> configs(1);
  for (std::size_t setting = 0; setting < sizes.size(); ++setting) {
    std::vector<Config> larger;
    for (int value = 0; value < sizes[setting]; ++value) {
      for (Config config : configs) larger.push_back(config.set("s" + std::to_string(setting), value));
    }
    configs = std::move(larger);
  }
  return configs;
}

RC_GTEST_PROP(Explorer, GivesEachConfigOnceButThoseItWasToldOf, ()) {
  const auto configs = space_of(*rc::gen::container<std::vector<int>>(3, rc::gen::inRange(1, 7)));
  Explorer explorer(configs);
  std::vector<int> counts(configs.size());
  const auto tell = [&](std::size_t index) {
    ++counts[index];
    explorer.tell(index, *rc::gen::element<double>(1, 2, 3, INFINITY));
  };
  tell(*rc::gen::inRange<std::size_t>(0, configs.size()));
  const std::size_t count = *rc::gen::inRange(1, 33);
  for (auto batch = explorer.next(count); !batch.empty(); batch = explorer.next(count)) {
    RC_ASSERT(batch.size() <= count);
    std::ranges::for_each(batch, tell);
  }
  RC_ASSERT(counts == std::vector(configs.size(), 1));
}

// Each landscape is a valley that runs across the settings, with noise, and with a third of its configs lost.
TEST(Explorer, ComesNearTheBestOfTenThousandInFiveHundred) {
  const std::vector<Config> configs = space_of({10, 10, 10, 10});
  int hits = 0;
  int hits_by_chance = 0;
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    const std::array centre{random() % 10, random() % 10, random() % 10, random() % 10};
    std::vector<double> times;
    for (const Config& config : configs) {
      const auto off = [&](int i) {
        return config.number("s" + std::to_string(i)) - static_cast<double>(centre[i]);
      };
      const double distance =
          std::abs(off(0) + off(1)) + std::abs(off(0) - off(1)) / 2 + std::hypot(off(2), off(3));
      times.push_back(random() % 3 == 0 ? INFINITY
                                        : 100 + 8 * distance + static_cast<double>(random() % 200) / 100);
    }
    Explorer explorer(configs);
    double found = INFINITY;
    double by_chance = INFINITY;
    for (int round = 0; round < 500 / 32; ++round) {
      for (const std::size_t index : explorer.next(32)) {
        explorer.tell(index, times[index]);
        found = std::min(found, times[index]);
        by_chance = std::min(by_chance, times[random() % times.size()]);
      }
    }
    hits += found <= 1.03 * std::ranges::min(times) ? 1 : 0;
    hits_by_chance += by_chance <= 1.03 * std::ranges::min(times) ? 1 : 0;
  }
  EXPECT_GE(hits, 19);
  EXPECT_LT(hits_by_chance, 10);
}

}  // namespace
}  // namespace hotforge::tuner
