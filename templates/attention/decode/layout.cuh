// The decode kernel's settings, parameters and memory. The host and the device both read this.
#pragma once

#include "templates/attention/common/work_tile.cuh"
#include "templates/attention/decode/balance.cuh"
#include "templates/common/swizzle.cuh"

namespace hotforge::attention::decode {

/// The query rows of one tensor-core product.
constexpr int kFragmentRows = 16;
constexpr int kMaxStages = 8;

struct Settings {
  /// Query rows (tokens times heads of a group) in a work tile.
  int bm;
  /// Keys in a warp's tile.
  int bn;
  int stages;
  int warps;
  /// A worker is several warps, which take different keys. Otherwise each warp is a worker.
  bool warp_split_k;
  /// With warp_split_k, the workers in a block. They have neighbouring KV heads, and copy their tiles
  /// together so that memory is read in longer pieces.
  int heads;
  /// Stream-K. Otherwise teams take whole sequences in turn, which starts sooner.
  bool balance;
  /// Blocks that make one worker, and merge through each other's shared memory (SM90 and later).
  int cluster;
  /// Only the host reads these two: blocks on each SM, and the most parts that a sequence is cut into.
  int blocks = 0;
  int partitions = 0;

  /// A worker's warps in one block, and in all.
  HF_INLINE constexpr int local_warps() const { return warp_split_k ? warps / heads : 1; }
  HF_INLINE constexpr int worker_warps() const { return local_warps() * cluster; }
  HF_INLINE constexpr int step_keys() const { return bn * worker_warps(); }
};

struct Params {
  AttentionParams attention;
  u32* counters;
  float* partials;
  int teams;
  /// The work tiles of one sequence and KV head that run side by side. Further ones follow in later rounds.
  int row_tiles;
  int partitions;
  /// See StreamK::among.
  float step_cost;
  /// Sequences with more queries than this are left to another kernel.
  int most_queries;
};

/// The steps of a work tile that one worker takes.
struct Segment {
  /// All of the sequence's queries, of which the worker has the rows from `first_row`.
  WorkTile work;
  TileSteps steps;
  int first;
  int end;
  int first_row;
  float k_descale;
  float v_descale;
};

/// A row's reference score, and the sum of its weights relative to that.
struct alignas(8) RowState {
  float reference;
  float sum;
};

/// In the workspace a row's state fills a 32-byte sector, or reading it would first fetch the rest from
/// memory.
constexpr int kStateCopies = 4;

/// Four values and their row's state.
constexpr int kPartialBytes = 16 + sizeof(RowState);

/// How far a worker has come in its stream-K share.
struct Progress {
  StreamK stream_k;
  Share share;
  /// The next 32 sequences: where they start, the first of them, and how often they have been gone over.
  u64 position = 0;
  int first_batch = 0;
  u32 pass = 0;
};

/// What each warp keeps in shared memory besides its ring.
struct WarpStorage {
  Segment segments[32];
  u64 lengths[32];
  Progress progress;
  Reduction reduction;
  RowState rows[kFragmentRows];
  /// The counter of the work tile's teams, as this worker found it.
  u32 ticket;
};

/// A tile whose rows have `row_bytes`, padded with zeros to whole panels.
HF_INLINE constexpr SwizzledTile tile_of(int rows, int row_bytes) {
  return {rows, row_bytes <= 32 ? 32 : row_bytes <= 64 ? 64 : 128};
}

struct Layout {
  /// The depths of K and V, rounded up to the 32 bytes that one ldmatrix covers.
  int depth;
  int value_depth;
  /// A stage holds a tile of K and one of V, or else the queries, or else a warp's results on their way out.
  SwizzledTile q_tile;
  SwizzledTile k_tile;
  SwizzledTile v_tile;
  SwizzledTile out_tile;
  int v_offset;
  int stage_bytes;
  /// Keys of a tile that always lie in one page, and the page numbers that a tile therefore needs.
  int run;
  int runs;
  /// From the start of a warp's memory, where its stages are.
  int pages_offset;
  int storage_offset;
  int warp_bytes;
  /// After the warps' memory, a block of a cluster gets so many of the others' results: their values, then
  /// their row states, then a barrier.
  int cluster_offset;
  int cluster_partials;
  int total;
  /// The floats of one partial in the workspace: values, then row states.
  int slot_floats;
  /// A thread's registers for queries, scores and the output.
  int tile_registers;
};

HF_INLINE constexpr Layout layout_of(const Settings& s, int depth, int value_depth, int kv_size, int page) {
  Layout l{};
  l.depth = round_up(depth, 32 / kv_size);
  l.value_depth = round_up(value_depth, 32 / kv_size);
  l.q_tile = tile_of(s.bm, 2 * l.depth);
  l.k_tile = tile_of(s.bn, kv_size * l.depth);
  l.v_tile = tile_of(s.bn, kv_size * l.value_depth);
  l.out_tile = tile_of(kFragmentRows, 4 * l.value_depth);
  l.v_offset = l.k_tile.bytes(kv_size * l.depth);
  l.stage_bytes = most(l.v_offset + l.v_tile.bytes(kv_size * l.value_depth),
                       most(l.q_tile.bytes(2 * l.depth), l.out_tile.bytes(4 * l.value_depth)));
  l.run = page == 0 ? s.bn : least(s.bn, page & -page);
  l.runs = s.bn / l.run;
  l.pages_offset = s.stages * l.stage_bytes;
  l.storage_offset = l.pages_offset + round_up(s.stages * l.runs * 4, 16);
  l.warp_bytes = round_up(l.storage_offset + static_cast<int>(sizeof(WarpStorage)), 128);
  l.cluster_offset = s.warps * l.warp_bytes;
  l.cluster_partials = round_up(kFragmentRows * value_depth / 4, s.cluster);
  l.total = l.cluster_offset + (s.cluster > 1 ? l.cluster_partials * kPartialBytes + 8 : 0);
  l.slot_floats = s.bm * (value_depth + 2 * kStateCopies);
  l.tile_registers = s.bm / kFragmentRows * (l.depth / 4 + l.value_depth / 2 + s.bn / 2);
  return l;
}

}  // namespace hotforge::attention::decode
