// The shape of the two tensor-core indexers, read by their kernels and by the host.
//
// Keys are the products' rows, and (token, head) pairs their columns. Consumer warpgroups form a grid: those
// in one query group share tokens and take turns at a tile's steps, and all of them share the tile.
#pragma once

#include "templates/common/swizzle.cuh"
#include "templates/fp8_index/common/schedule.cuh"

namespace hotforge::indexer {

constexpr int kMaxConsumers = 4;
constexpr int kMaxStages = 16;
constexpr int kMaxWorkTokens = 16;
constexpr int kQueryBuffers = 2;
constexpr int kControlBytes = 1280;
constexpr int kTensorMemoryColumns = 512;

struct TensorCoreParams {
  TensorMap q;
  TensorMap k;
  IndexParams index;
};

struct Settings {
  /// Tokens in a work tile, and keys in a key tile.
  int bq;
  int bn;
  int stages;
  int consumers;
  /// Each consumer's part of bq.
  int tokens;
};

struct Layout : Settings {
  bool tcgen05;
  int heads;
  int depth;
  int page;

  HF_INLINE constexpr int step() const { return tcgen05 ? 128 : 64; }
  HF_INLINE constexpr Tiling tiling() const { return {bq, step()}; }
  HF_INLINE constexpr int query_groups() const { return bq / tokens; }
  HF_INLINE constexpr int key_groups() const { return consumers / query_groups(); }
  HF_INLINE constexpr int threads() const { return 128 * (consumers + 1); }

  /// Keys in one copy. It divides the page and the step.
  HF_INLINE constexpr int box() const { return page == 0 ? step() : least(page & -page, step()); }

  HF_INLINE constexpr int padded_heads() const { return round_up(heads, tcgen05 ? 16 : 8 / tokens); }
  /// Tokens take turns at the columns, with this many heads each. wgmma gives a lane two columns of every
  /// eight, so with turns that repeat every eight a lane sees one token only, and sums with few shuffles.
  HF_INLINE constexpr int run() const { return tcgen05 || tokens == 1 ? padded_heads() : 8 / tokens; }
  HF_INLINE constexpr int columns() const { return tokens * padded_heads(); }
  HF_INLINE constexpr int token_of(int column) const { return column / run() % tokens; }
  HF_INLINE constexpr int head_of(int column) const {
    return column / (run() * tokens) * run() + column % run();
  }

  /// A row is one swizzle wide, so any whole number of 8-row groups is a tile.
  HF_INLINE constexpr SwizzledTile tile() const { return {8, depth}; }

  /// Offsets in shared memory.
  HF_INLINE constexpr int keys_at(int stage) const { return stage * bn * depth; }
  HF_INLINE constexpr int queries_at(int buffer, int group) const {
    return keys_at(stages) + (buffer * query_groups() + group) * columns() * depth;
  }
  HF_INLINE constexpr int scales_at(int stage) const { return queries_at(kQueryBuffers, 0) + stage * bn * 4; }
  HF_INLINE constexpr int weights_at(int buffer, int group) const {
    return scales_at(stages) + (buffer * query_groups() + group) * columns() * 4;
  }
  HF_INLINE constexpr int control_at() const { return weights_at(kQueryBuffers, 0); }
  HF_INLINE constexpr int shared_bytes() const { return control_at() + kControlBytes; }

  /// wgmma keeps only about 14 bits of an e4m3 sum. Many heads average that error out; with few, parts of the
  /// depth get accumulators of their own, which are added in fp32.
  HF_INLINE constexpr int chains() const { return least(heads <= 8 ? 4 : heads <= 16 ? 2 : 1, depth / 32); }

  /// What a consumer thread needs: its dots, its weights, and a few more.
  HF_INLINE constexpr int needed_registers() const {
    return tcgen05 ? tokens * heads + 64 : chains() * columns() / 2 + columns() / 4 + 16;
  }
  /// Whether the next launch's block fits beside this one, and so can set itself up in advance.
  HF_INLINE constexpr bool leaves_room() const {
    return !tcgen05 && shared_bytes() <= 113 << 10 &&
           needed_registers() + 8 <= 65536 / (2 * threads()) / 8 * 8;
  }
  HF_INLINE constexpr int launch_registers() const { return least(65536 / threads() / 8 * 8, 248); }
  /// Whether consumers take registers from the producer warpgroup.
  HF_INLINE constexpr bool moves_registers() const {
    return consumers > 1 && needed_registers() + 16 > launch_registers();
  }
  HF_INLINE constexpr int producer_registers() const { return consumers == 2 ? 40 : 32; }
  HF_INLINE constexpr int consumer_registers() const {
    if (!moves_registers()) return launch_registers();
    return (launch_registers() * (consumers + 1) - producer_registers()) / consumers / 8 * 8;
  }

  /// tcgen05 only: each consumer has two accumulators in tensor memory.
  HF_INLINE constexpr int accumulator_at(int consumer, int buffer) const {
    return (2 * consumer + buffer) * round_up(columns(), 32);
  }
};

}  // namespace hotforge::indexer
