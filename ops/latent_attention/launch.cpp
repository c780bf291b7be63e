// The launch that the tensor-core families share.
#include <algorithm>

#include "driver/tensor_map.h"
#include "ops/latent_attention/operation.h"

namespace hotforge::latent {
namespace {

constexpr const char* kCombineEntry = "latent_combine";
constexpr int kLargestTeam = 8;

// As many blocks as every sequence has rows for. Beside long prompts it is at least two, which share enough
// of their reads to keep the tensor cores busy; half of the blocks can still fill the memory bus for
// decoding.
int team_size(const Call& call, const Blocks& blocks) {
  const auto blocks_for = [&](std::int64_t queries) {
    return ceil_div<std::int64_t>(queries * call.variant.heads, blocks.tiling.rows);
  };
  const std::int64_t mean = call.tokens / std::max<std::int64_t>(call.sizes.batch, 1);
  const std::int64_t needed = call.tokens == call.sizes.batch * call.sizes.queries
                                  ? blocks_for(call.sizes.queries)
                                  : std::max(blocks_for(1), std::min<std::int64_t>(blocks_for(mean), 2));
  const auto turns = ceil_div<std::int64_t>(needed, std::min(kLargestTeam, blocks.count));
  return static_cast<int>(ceil_div(needed, turns));
}

// The line of work is counted in 31 bits.
void check_work(const Call& call, const Params& p, Tiling tiling) {
  const std::int64_t team_rows = std::int64_t{p.sharing.team_size.value} * tiling.rows;
  const std::int64_t items = call.tokens * call.variant.heads / team_rows + p.sequences;
  const std::int64_t tiles = items * (p.most_keys / tiling.keys + 1 +
                                      std::max<std::int64_t>(kCharge, p.sharing.teams.value / items));
  if (tiles >= std::int64_t{1} << 31)
    refuse(
        "q has {} tokens with room for {} keys each, which is {} tiles; the limit is 2^31, so split the call",
        call.tokens, p.most_keys, tiles);
}

void encode_maps(const Variant& v, u32 box_keys, Params& p) {
  p.has_maps = p.pages != 0 && p.page.value % box_keys == 0;
  const auto encode = [&](const Strided& rows, int columns, TensorMap& map) {
    // A single page's stride may be anything.
    const i64 page_stride = p.pages == 1 ? rows.row : rows.outer;
    p.has_maps &= rows.row > 0 && page_stride > 0;
    if (!p.has_maps || columns == 0) return;
    driver::encode({.base = rows.data,
                    .element_bytes = 2,
                    .rank = 3,
                    .dims = {static_cast<u64>(columns), p.page.value, p.pages},
                    .byte_strides = {static_cast<u64>(rows.row), static_cast<u64>(page_stride)},
                    .box = {64, box_keys, 1},
                    .swizzle = 128,
                    .l2_promotion = 128},
                   &map);
  };
  encode(p.cache.latent, v.value_depth, p.maps[0]);
  encode(p.cache.rotary, v.depth - v.value_depth, p.maps[1]);
}

}  // namespace

void write_combiner(const LatentProblem& problem, const Gpu& /*gpu*/, const Config& /*config*/,
                    SourceWriter& writer) {
  if (!problem.variant.batch_invariant) writer.entry(kCombineEntry, "Combiner");
}

Launch<Call> launch_of(const LatentFamily& family, const Variant& variant, const Blocks& blocks,
                       const driver::Module& module) {
  const bool cuts = !variant.batch_invariant;
  const driver::Kernel kernel = module.kernel(family.kernel.entry, blocks.shared_bytes);
  const driver::Kernel combine = cuts ? module.kernel(kCombineEntry) : kernel;
  const std::size_t partials_at = kCounterBytes + round_up<std::size_t>(2 * sizeof(Cut) * blocks.count, 256);
  const auto run = [=](const Call& call, Stream stream, std::byte* workspace) {
    Params p = call.params;
    const u32 team = team_size(call, blocks);
    const u32 teams = blocks.count / team;
    p.sharing = {Divisor::of(team), Divisor::of(teams), Divisor::of(blocks.least_share)};
    check_work(call, p, blocks.tiling);
    if (blocks.box_keys != 0) encode_maps(call.variant, blocks.box_keys, p);
    if (cuts) {
      p.cuts = reinterpret_cast<Cut*>(workspace + kCounterBytes);
      p.partials = reinterpret_cast<float*>(workspace + partials_at);
    }
    driver::Grid grid{
        .blocks = {team, teams, 1}, .threads = static_cast<u32>(blocks.threads), .programmatic = true};
    kernel.launch(grid, stream, &p);
    grid.blocks[2] = 2 * kMergingBlocks;
    grid.threads = 32 * kMergingWarps;
    if (cuts) combine.launch(grid, stream, &p);
  };
  const Slots slots{blocks.tiling.rows, variant.value_depth};
  return {run, cuts ? partials_at + sizeof(float) * 2 * blocks.count * slots.floats() : 0};
}

}  // namespace hotforge::latent
