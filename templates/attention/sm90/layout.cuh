// The FA3 kernel's settings, parameters and shared-memory map, for the host and the device alike.
#pragma once

#include "templates/attention/common/schedule.cuh"
#include "templates/common/slots.cuh"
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
/// that warp within stages + 2 of the consumers' work tile, and the oldest in use is q_buffers behind that.
constexpr int kWorkSlots = 16;
static_assert(kWorkSlots >= kMaxStages + kMaxQBuffers + 2);
/// Room for the work tiles and barriers.
constexpr int kControlBytes = 2176;
constexpr int kMaxSharedBytes = 227 << 10;

/// The rows of Q, K and one slice of V: their elements, and each one's bytes.
struct Operands {
  int depth;
  int value_depth;
  int q_size;
  int kv_size;
};

/// All that follows from the settings and the operands.
struct Layout {
  /// Consumer warpgroups. Each has 64 rows of its own: `tokens` tokens of `pack` heads.
  int consumers;
  int tokens;
  /// Keys in one TMA copy of K or V; 0 when they are gathered.
  int box;
  Tiling tiling;
  SwizzledTile q_tile;
  SwizzledTile kv_tile;
  /// An e4m3 V is widened to fp16 by one more warpgroup. So is K to Q's type, unless Q is e4m3 too.
  bool widens_k;
  bool widens_v;
  /// Steps of 32 bytes in a row of Q.
  int qk_steps;
  /// Steps in each part of Q's depth but the last.
  int qk_stage_steps;
  /// Of V, in one product; a second has any others. No instruction may take more registers than a thread had
  /// at the launch.
  int value_columns;
  /// One consumer's part of a Q buffer, which later stages its output.
  int q_bytes;
  int k_bytes;
  int v_bytes;
  /// Offsets in shared memory. Q is at 0.
  int k;
  int v;
  int control;
  int total;
  /// The sequences whose demands the balanced scheduler keeps, in 4 bytes each after the control block.
  int kept_sequences;
  Slots slots;
  /// Registers a thread, after the producer has given up what it can spare.
  int producer_registers;
  int widener_registers;
  int consumer_registers;

  HF_INLINE constexpr int threads() const { return 128 * (consumers + (widens_v ? 2 : 1)); }
  /// With only two warpgroups, each has all the registers that it can use.
  HF_INLINE constexpr bool moves_registers() const { return threads() > 256; }
};

HF_INLINE constexpr Layout layout_of(const Settings& s, const Operands& o, bool paged, int box) {
  const int q_row = o.q_size * o.depth;
  Layout l{};
  l.widens_k = o.kv_size < o.q_size;
  l.widens_v = o.kv_size == 1;
  l.box = box;
  l.consumers = s.bm / 64;
  l.tokens = 64 / s.pack;
  l.tiling = {l.consumers * l.tokens, s.pack, s.bn, paged ? most(box, 1) : 1};
  l.q_tile = {64, s.swizzle};
  l.kv_tile = {s.bn, s.swizzle};
  l.qk_steps = ceil_div(q_row, 32);
  l.qk_stage_steps = least(l.q_tile.panels(q_row) / s.num_qk_stages * s.swizzle / 32, l.qk_steps);
  l.value_columns = l.threads() >= 512 && o.value_depth > 192 ? 128 : round_up(o.value_depth, 16);
  l.q_bytes = l.q_tile.bytes(s.store == Store::direct ? q_row : most(q_row, 2 * o.value_depth));
  l.k_bytes = l.kv_tile.bytes(q_row);
  l.v_bytes = l.kv_tile.bytes(2 * o.value_depth);
  l.k = s.q_buffers * l.consumers * l.q_bytes;
  l.v = l.k + s.stages * l.k_bytes;
  l.control = l.v + s.stages * l.v_bytes;
  l.kept_sequences = s.scheduler == Scheduler::balanced
                         ? clamped((kMaxSharedBytes - l.control - kControlBytes) / 128 * 32, 224, 2048)
                         : 0;
  l.total = l.control + kControlBytes + 4 * l.kept_sequences;
  l.slots = {s.bm, o.value_depth};
  l.producer_registers = s.load == Load::gather || s.scheduler == Scheduler::balanced ? 56
                         : l.consumers == 3                                           ? 32
                                                                                      : 40;
  l.widener_registers = l.widens_v ? 40 : 0;
  // What the block was launched with, over each thread of a warpgroup.
  const int pool = 65536 / l.threads() / 8 * 8 * (l.threads() / 128);
  const int left = (pool - l.producer_registers - l.widener_registers) / l.consumers / 8 * 8;
  l.consumer_registers = l.moves_registers() ? least(left, 240) : 255;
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

/// A work tile, with its e4m3 operands' descales.
struct Work : WorkTile {
  float score_descale;
  float value_descale;
};

struct Params {
  /// Q is (column, head in pack, pack, row, sequence), from q_tma. K and V are (column, window, low, high).
  /// The output is (column, head in pack, window, low, high).
  TensorMap q;
  TensorMap k;
  TensorMap v;
  TensorMap out;
  Schedule schedule;
  /// For each slot under split-KV.
  Work* cut_work;
  float* partials;
  AttentionParams attention;
};

}  // namespace hotforge::attention::fa3
