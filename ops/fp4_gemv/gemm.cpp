#include "ops/fp4_gemv/gemm.h"

#include <algorithm>
#include <map>

namespace hotforge::gemv::gemm {
namespace {

// These are fitted to an H100's times. In bytes a clock: an SM's sums on their way to L2 or back.
constexpr double kSumRate = 45;
// In clocks: a tile's start and end, and the three trips to L2 by which parts meet.
constexpr double kTileLatency = 1900;
constexpr double kMeeting = 4500;
// Workers that are at different places along K share no more activations than this in L2.
constexpr double kSharedBytes = 16e6;

// Decoding hides hardly at all under the products.
double step_clocks(const Tiling& t, int width) {
  return t.blocks_per_sm * t.stage.depth * t.stage.rows * (width / t.products + 1 / t.weights);
}

Scheduled with_width(const Tiling& t, int m, int n, int k, int width) {
  Schedule s{.row_tiles = ceil_div(n, t.stage.rows * t.cluster),
             .token_tiles = ceil_div(m, width),
             .width = width,
             .steps = ceil_div(k, t.stage.depth),
             .workers = t.workers};
  s.band = std::min(t.band, s.token_tiles);
  const double step = step_clocks(t, width);
  const double sums = 4.0 * t.blocks_per_sm * t.stage.rows * std::min(width, m) / kSumRate;
  const double tile = kTileLatency + s.steps * step + sums / 2;
  const int waves = s.tiles() / t.workers;
  const int left = s.tiles() % t.workers;

  Scheduled best{s, (waves + (left > 0 ? 1 : 0)) * tile};
  // Schedule::owner_of() multiplies these.
  const bool countable =
      std::int64_t{t.workers + left} * s.steps * t.workers < std::numeric_limits<int>::max();
  const double scattered = 2.0 * s.band * width * k > kSharedBytes ? 1.5 : 1.0;
  const int most = countable ? std::min(t.workers, left * s.steps) : 0;
  for (int parts = 2; (parts - 1) * left < most && parts <= (t.splits == 0 ? kMaxSplits : t.splits);
       ++parts) {
    s.shared_tiles = left;
    s.sharers = std::min(parts * left, most);
    // Where cuts do not fall on the tiles' edges, most workers have parts of two tiles.
    const int uneven = s.sharers % left != 0 ? 1 : 0;
    const double misses = uneven != 0 ? scattered : 1.0;
    const double own = ceil_div(left * s.steps, s.sharers) * step * misses + (1 + uneven) * kTileLatency;
    const double clocks = waves * tile + own + kMeeting + (parts + 0.5) * sums;
    if (clocks < best.clocks || t.splits != 0) best = {s, clocks};
  }
  // With a whole wave shared too, a tile has at most two parts, and the first ends long after the second.
  if (countable && t.splits == 0 && waves > 0 && left > 0) {
    s.shared_tiles = t.workers + left;
    s.sharers = t.workers;
    const double own = ceil_div(s.shared_tiles * s.steps, s.sharers) * step * scattered + 2 * kTileLatency;
    const double clocks = (waves - 1) * tile + own + 6 * sums;
    if (clocks < best.clocks) best = {s, clocks};
  }
  Schedule& chosen = best.schedule;
  if (waves == 0) chosen.workers = std::max(left, chosen.sharers);
  return best;
}

}  // namespace

Scheduled schedule_for(const Tiling& tiling, int m, int n, int k) {
  Scheduled best = with_width(tiling, m, n, k, tiling.stage.tokens);
  for (int narrowing = 1; narrowing < tiling.widths; ++narrowing) {
    const Scheduled other = with_width(tiling, m, n, k, tiling.stage.tokens - narrowing * tiling.width_step);
    if (other.clocks < best.clocks) best = other;
  }
  return best;
}

int most_tokens(const Tiling& tiling, int n) {
  // Narrowed tiles are at most twice as many.
  const std::int64_t token_tiles = (1 << 29) / ceil_div(n, tiling.stage.rows);
  return static_cast<int>(std::min<std::int64_t>(token_tiles * tiling.stage.tokens, kMaxM));
}

std::size_t workspace_bytes(const Tiling& t) {
  const std::size_t slots = t.splits == 1 ? 0 : 3 * t.workers;
  return kCounterBytes + slots * t.cluster * t.stage.rows * t.stage.tokens * sizeof(float);
}

std::string obstacle(const GemvProblem& problem) {
  if (problem.variant.k == 0) return "K is 0";
  return problem.variant.unaligned ? "the rows of a, packed or scales are not aligned" : "";
}

std::vector<Config> quickest(const GemvFamily& family, const GemvProblem& problem, const Gpu& gpu,
                             const Config& pins, const std::vector<Config>& configs,
                             const std::function<Tiling(const Config&)>& tiling_of) {
  constexpr std::size_t kKept = 4;
  const int most = static_cast<int>(std::clamp<std::int64_t>(problem.sizes.rows, kMaxTokens, 1 << 14));
  std::multimap<double, Config> by_time;
  for (const Config& idea : configs) {
    const Config config = overlaid(idea, pins);
    if (!family.fits(problem, gpu, config)) continue;
    double clocks = 0;
    for (const int m : {most * 5 / 8, most * 13 / 16, most})
      clocks += schedule_for(tiling_of(config), m, std::max(problem.variant.n, 1), problem.variant.k).clocks;
    by_time.emplace(clocks, config);
  }
  // Its flaw tells the caller what is wrong with the pins.
  if (by_time.empty()) return {configs.front()};
  std::vector<Config> kept;
  for (const auto& [time, config] : by_time) {
    if (kept.size() < kKept && time <= 1.3 * by_time.begin()->first) kept.push_back(config);
  }
  return kept;
}

}  // namespace hotforge::gemv::gemm
