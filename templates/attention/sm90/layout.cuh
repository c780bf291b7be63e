// The FA3 kernel's settings, parameters and shared-memory map, for the host and the device alike.
#pragma once

#include "templates/attention/common/schedule.cuh"
#include "templates/common/swizzle.cuh"

namespace hotforge::attention::fa3 {

using attention::Scheduler;
enum class Store { tma, direct };
enum class Load { tma, gather };

/// docs/attention.md describes each setting.
struct Settings {
  int bm;
  int bn;
  int stages;
  int swizzle;
  int pack;
  int q_buffers;
  int num_qk_stages;
  Scheduler scheduler;
  bool chain;
  bool pingpong;
  /// Exponentials that a thread computes while the previous tile's P V runs.
  int early_exponentials;
  bool split;
  Store store;
  Load load;
};

constexpr int kMaxStages = 4;
constexpr int kMaxQBuffers = 4;
constexpr int kMaxQkStages = 4;
constexpr int kMaxConsumers = 3;
/// Work tiles pass from the K warp to the others through a ring with no "empty" barriers. The K ring keeps
/// that warp within stages + 1 of the consumers' work tile, and the oldest in use is q_buffers behind that.
constexpr int kWorkSlots = 16;
static_assert(kWorkSlots >= kMaxStages + kMaxQBuffers + 1);
/// Room for the work tiles and barriers.
constexpr int kControlBytes = 2048;

/// All that follows from the settings and the depths.
struct Layout {
  /// Consumer warpgroups. Each has 64 rows of its own: `tokens` tokens of `pack` heads.
  int consumers;
  int tokens;
  /// Keys in one TMA copy of K or V; 0 when they are gathered.
  int box;
  Tiling tiling;
  SwizzledTile q_tile;
  SwizzledTile kv_tile;
  /// Steps of 16 columns in each part of Q's depth but the last.
  int qk_stage_steps;
  /// One consumer's part of a Q buffer, which later stages its output.
  int q_bytes;
  int k_bytes;
  int v_bytes;
  /// Offsets in shared memory. Q is at 0.
  int k;
  int v;
  int control;
  int total;
  /// What one warp leaves in the workspace for its part under split-KV: its accumulators and softmax.
  int part_floats;
  /// Registers a thread, after the producer has given up what it can spare.
  int producer_registers;
  int consumer_registers;

  HF_INLINE constexpr int threads() const { return 128 * (consumers + 1); }
};

HF_INLINE constexpr Layout layout_of(const Settings& s, int depth, int value_depth, bool paged, int box) {
  Layout l{};
  l.box = box;
  l.consumers = s.bm / 64;
  l.tokens = 64 / s.pack;
  l.tiling = {l.consumers * l.tokens, s.pack, s.bn, paged ? most(box, 1) : 1};
  l.q_tile = {64, s.swizzle};
  l.kv_tile = {s.bn, s.swizzle};
  l.qk_stage_steps =
      least(l.q_tile.panels(2 * depth) / s.num_qk_stages * s.swizzle / 32, ceil_div(depth, 16));
  l.q_bytes = l.q_tile.bytes(2 * (s.store == Store::direct ? depth : most(depth, value_depth)));
  l.k_bytes = l.kv_tile.bytes(2 * depth);
  l.v_bytes = l.kv_tile.bytes(2 * value_depth);
  l.k = s.q_buffers * l.consumers * l.q_bytes;
  l.v = l.k + s.stages * l.k_bytes;
  l.control = l.v + s.stages * l.v_bytes;
  l.total = l.control + kControlBytes;
  l.part_floats = 32 * (round_up(value_depth, 16) / 2 + 4);
  l.producer_registers = s.load == Load::gather ? 56 : l.consumers == 2 ? 40 : 32;
  // What the block was launched with, over each thread of a warpgroup.
  const int pool = l.consumers == 2 ? 504 : 512;
  l.consumer_registers = l.consumers == 1 ? 255 : (pool - l.producer_registers) / l.consumers;
  return l;
}

/// TMA clips a copy only at its tensor's edge, but a sequence can end anywhere. So in the maps of K, V and
/// the output the rows are a window just one box long, which does the clipping, and two more dimensions move
/// that window by any multiple of 16 bytes. They span all 64 bits, so a move backwards wraps around. (A base
/// address before the tensor would not do: a clipped copy faults if the base is not mapped.)
struct Clip {
  int window;
  int low;
  int high;
};
constexpr int kClipBits = 30;

/// For a box of `box` rows that starts `offset` bytes into its tensor, of which only those in `kept` are
/// touched. `kept` counts from the box's start, and may cut one end of the box but not both.
HF_INLINE constexpr Clip clip(int box, i64 offset, i64 row_stride, Range kept) {
  const int window = kept.begin > 0 ? -kept.begin : box - clamped(kept.end, 0, box);
  const u64 chunks = static_cast<u64>(offset - window * row_stride) / 16;
  return {window, static_cast<int>(chunks % (1U << kClipBits)), static_cast<int>(chunks >> kClipBits)};
}

struct Params {
  /// Q is (column, head in pack, pack, row, sequence), from q_tma. K and V are (column, window, low, high).
  /// The output is (column, head in pack, window, low, high).
  TensorMap q;
  TensorMap k;
  TensorMap v;
  TensorMap out;
  Schedule schedule;
  float* partials;
  AttentionParams attention;
};

}  // namespace hotforge::attention::fa3
