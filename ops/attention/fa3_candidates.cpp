// FA3's default config for a problem, and the others that the tuner measures.
#include <algorithm>

#include "ops/attention/fa3.h"

namespace hotforge::attention::fa3 {
namespace {

// What the choice of tiles turns on: the variant, the bucket, and the exact size of a window.
struct Profile {
  Profile(const AttentionProblem& problem, const Gpu& gpu)
      : depth(std::max(problem.variant.depth, problem.variant.value_depth)),
        pack(best_pack(problem, 128, 2)),
        span(reach_of(problem.mask).span()),
        narrow(problem.variant.e4m3_kv()),
        paged(problem.variant.page != 0),
        gathers(problem.variant.page % kLeastBox != 0) {
    const Sizes& sizes = problem.sizes;
    keys =
        reach_of(problem.mask).visible(sizes.keys - std::min(sizes.queries, sizes.keys) / 2 - 1, sizes.keys);
    const std::int64_t blocks = std::max(ceil_div<std::int64_t>(sizes.total_queries, 64 / pack), sizes.batch);
    const std::int64_t tiles = blocks * (problem.variant.heads / pack);
    waves = static_cast<double>(tiles) / gpu.sms;
    rows = sizes.queries * pack;
    most_keys = sizes.keys;
    decoding = sizes.queries <= kDecodeQueries ||
               (paged && sizes.batch >= 8 && sizes.total_queries <= 64 * sizes.batch && keys >= 1024);
    sliced = problem.variant.sliced();
    // A few unpaged sequences with as many queries each are taken to be alike. A cache's keys may be any
    // number.
    const bool alike = !paged && sizes.batch <= 32 && sizes.queries > kDecodeQueries &&
                       sizes.total_queries == sizes.batch * sizes.queries;
    const bool uneven = sizes.batch > 1 && !alike;
    cuts = !problem.variant.batch_invariant && keys >= 1024 &&
           (uneven || waves <= (keys >= 4 * sizes.queries ? 8 : 4));
    balances = uneven || cuts || sliced || problem.variant.batch_invariant;
    for (const Mask::Node& node : problem.mask.nodes()) {
      using enum Mask::Kind;
      intricate |= node.kind == tensor || node.kind == alibi || node.kind == custom || node.kind == either;
    }
  }

  int depth;
  int pack;
  int span;
  bool narrow;
  bool paged;
  bool gathers;
  /// Whether the mask looks at single scores, which takes registers.
  bool intricate = false;
  /// The keys that a middling query sees.
  std::int64_t keys;
  /// Tiles of 64 rows for each SM.
  double waves;
  /// Of one sequence and one group of heads.
  std::int64_t rows;
  std::int64_t most_keys;
  /// Whether most of the sequences may be decoding.
  bool decoding;
  bool sliced;
  /// Whether the batch needs the balanced scheduler, and whether that may have to cut work tiles.
  bool balances;
  bool cuts;
};

// The widest key tile that leaves the softmax room.
int widest_tile(const Profile& profile, int bm) {
  if (bm == 192) return (profile.depth <= 64 ? 128 : 96) - (profile.gathers || profile.balances ? 16 : 0);
  return profile.depth <= 128 ? 128 : profile.depth <= 192 ? 96 : profile.depth <= 256 ? 64 : 32;
}

// A window's work tiles all see as many keys, so some widths leave much less over than others.
int tile_for_window(const Profile& profile, int bm) {
  const int keys = profile.span + bm / 64 * (64 / profile.pack) - 1 + (profile.paged ? 16 : 0);
  // Each tile costs about as much again as 24 keys.
  const auto cost = [&](int bn) { return ceil_div(keys, bn) * (bn + 24); };
  int best = widest_tile(profile, bm);
  for (int bn = best; bn >= 48; bn -= 16) best = cost(bn) < cost(best) ? bn : best;
  return best;
}

Config tiles_with_rows(Config config, const Profile& profile, int bm) {
  int bn = profile.span != 0 && profile.keys >= profile.span ? tile_for_window(profile, bm)
                                                             : widest_tile(profile, bm);
  bn = static_cast<int>(std::min<std::int64_t>(bn, std::max<std::int64_t>(profile.most_keys, 32)));
  // Where memory is the limit, three stages of narrower tiles keep it busy. A fourth only slows it.
  const bool streams = profile.decoding && !profile.narrow && profile.depth > 64 && profile.depth <= 128;
  if (streams && !(profile.gathers && bm > 64)) bn = std::min(bn, bm == 64 ? 64 : 96);
  // A few work tiles are cut into parts of a key tile or two, whose widening nothing hides.
  if (profile.decoding && profile.narrow && profile.waves <= 0.125) bn = std::min(bn, 64);
  // Work tiles of a key tile or two pass faster than memory answers, so more of them must be on their way.
  const bool brief = profile.keys <= 2 * std::int64_t{bn};
  return config.set("stages", brief ? 4 : 3).set("q_buffers", brief ? 4 : 2).set("bm", bm).set("bn", bn);
}

// Changes to the common settings, best guess first.
std::vector<Config> ideas(const Config& common, const Profile& profile, bool asked_to_split) {
  const int most_rows = profile.depth <= 96 && !profile.intricate && !profile.narrow ? 192 : 128;
  // Where long work tiles can be cut, a few tall ones fill the GPU too. Drafts come in graphs, whose bound
  // says nothing of their length.
  const bool long_cuts = profile.cuts && profile.keys > 4096;
  const bool few = long_cuts ? profile.decoding && profile.waves <= 0.25 : profile.waves <= 1.5;
  const int bm = profile.rows <= 64 || few ? 64 : profile.waves <= 4 || profile.rows <= 128 ? 128 : most_rows;
  Config usual = tiles_with_rows(common, profile, bm);
  if (asked_to_split) usual.set("split", 1);

  std::vector<Config> list{usual};
  for (int rows = profile.waves <= 4 || profile.rows <= 128 || profile.balances ? 64 : 128; rows <= most_rows;
       rows += 64)
    list.push_back(tiles_with_rows(common, profile, rows));
  for (const int change : {32, 16, -16, -32})
    list.push_back(Config(usual).set("bn", usual.number("bn") + change));
  // The tuner sees one set of lengths, so a batch that needs balancing is never offered less.
  if (!profile.balances) {
    // A block for each work tile overlaps nothing between them, so it has a chance only where they are few.
    if (profile.waves <= 12) list.push_back(Config(usual).set("scheduler", "transient"));
    list.push_back(Config(usual).set("scheduler", "tiled"));
  }
  for (const char* change : {"stages=2", "swizzle=64", "chain=0", "pingpong=0"}) {
    list.push_back(overlaid(usual, Config(change)));
  }
  return list;
}

// What keeps ptxas from spilling, and from working out again in the main loop what it had no room to keep.
int register_margin(const Profile& profile, const Settings& s) {
  if (profile.intricate || profile.narrow) return 16;
  if (s.scheduler == Scheduler::balanced) return 8;
  if (s.split && 64 % s.pack != 0) return 4;
  return s.bn >= 160 ? -4 : 0;
}

// As many exponentials as there are registers for. With a third consumer, two products hide each softmax.
int early_exponentials(const AttentionProblem& problem, const Profile& profile, const Config& config) {
  const Settings s = settings_of(config);
  const int room = spare_registers(problem, s) - register_margin(profile, s);
  return s.bm == 192 ? 0 : std::clamp(room, 0, s.bn * 3 / 8) / 4 * 4;
}

// The config with the least concessions that let it run under the pins; unchanged if none do.
Config made_to_fit(const AttentionProblem& problem, const Gpu& gpu, const Config& config,
                   const Config& pins) {
  for (const char* tiles : {"", "bm=128", "bm=128 bn=128", "bm=128 bn=64", "bm=64 bn=32", "bm=64 bn=16"}) {
    Config fitted = overlaid(config, Config(tiles));
    for (const char* buffers :
         {"", "q_buffers=2", "stages=3", "stages=2", "q_buffers=1 chain=0", "store=direct"}) {
      const Config smaller = overlaid(fitted, Config(buffers));
      if (smaller.number("stages") <= fitted.number("stages")) fitted = smaller;
      if (kFa3.fits(problem, gpu, overlaid(fitted, pins))) return fitted;
    }
  }
  return config;
}

}  // namespace

std::vector<Config> candidates(const AttentionProblem& problem, const Gpu& gpu, const Config& pins) {
  const Variant& v = problem.variant;
  const Profile profile(problem, gpu);
  Config common = defaults_of(kFa3.settings);
  common.set("pack", profile.pack);
  common.set("scheduler", profile.balances ? "balanced" : "queued").set("split", profile.cuts ? 1 : 0);
  common.set("store", v.out_dtype == DType::f32 || profile.sliced ? "direct" : "tma");
  common.set("load", profile.gathers ? "gather" : "tma");

  std::vector<Config> configs;
  for (const Config& idea : ideas(common, profile, problem.partitions > 1)) {
    Config& config = configs.emplace_back(made_to_fit(problem, gpu, idea, pins));
    if (const Config pinned = overlaid(config, pins); kFa3.fits(problem, gpu, pinned)) {
      config.set("overlap", early_exponentials(problem, profile, pinned));
    }
  }
  return configs;
}

}  // namespace hotforge::attention::fa3
