// The order of prefill work tiles: a map from an index to a place in the batch, which needs no planning
// launch and no host lengths.
#pragma once

#include "templates/attention/common/work_tile.cuh"
#include "templates/common/slots.cuh"

namespace hotforge::attention {

/// How a block comes by its indices: it has only its own; or it is persistent, and takes a fixed series of
/// them, or the next from an atomic counter; or the same, in an order that it works out from the lengths.
enum class Scheduler { transient, tiled, queued, balanced };

constexpr int kQueues = 2;
constexpr int kFirstSlotCounter = kQueues + 1;
/// Of one work tile, and of all that a workspace holds.
constexpr int kMaxParts = kMaxMergedParts;
constexpr u32 kMaxSlots = 1024;
/// A section's keys and values take about this much of L2.
constexpr u32 kSectionBytes = 16 << 20;

/// A column is the work tiles of one sequence that share their heads. Columns go in sections whose keys fit
/// in L2 together, and within a section the last queries, which see the most keys, go first.
struct Schedule {
  /// Indices run from 0 to here. Some may name no work.
  u32 work_tiles;
  /// Columns in a section.
  u32 section;
  /// For split-KV, how many parts each work tile's keys are cut into. The balanced scheduler takes it as the
  /// count for the longest, and 0 as leave to choose.
  u32 parts = 1;
  /// The balanced scheduler's: the parts that the workspace holds, and how many blocks keep memory busy.
  u32 slots = 0;
  float saturating = 1;
  /// One for each queue, one of finished blocks, and one for each slot that says whether it is filled. All
  /// are zero between calls.
  u32* counters = nullptr;
};

/// Shared memory that a scheduler may use as it likes.
struct Notes {
  u32* words;
  int count;
};

/// The KV heads in a section, given how many would fit. Sections are about equal.
template <class Count>
HF_INLINE constexpr Count section_of(Count kv_heads, Count fitting) {
  return ceil_div(kv_heads, ceil_div(kv_heads, most(fitting, Count{1})));
}

/// How many indices each of a batch's `columns` head groups needs. A ragged sequence b starts at index
/// offsets[b] / tokens + b, which wastes at most one index a sequence and can be found by bisection.
HF_INLINE constexpr i64 schedule_length(bool ragged, i64 batch, i64 q_rows, i64 tokens) {
  return ragged ? q_rows / tokens + batch : batch * ceil_div(q_rows, tokens);
}

/// Sequences that are scheduled together. A slot is one index for each head group.
struct BatchSpan {
  u32 first_batch;
  u32 sequences;
  u32 first_slot;
  /// Tiles of queries in each sequence; 0 if there is no such span.
  u32 blocks;
};

/// The span that holds a slot: a ragged sequence, or else the whole batch.
HF_INLINE BatchSpan batch_span_at(const AttentionParams& p, Tiling tiling, u32 slot) {
  if (p.q_offsets == nullptr)
    return {0, static_cast<u32>(p.batch), 0, ceil_div<u32>(p.q_rows, tiling.tokens)};
  const auto start = [&](u32 b) {
    return static_cast<u32>(bounded(p.q_offsets[b], p.q_rows)) / tiling.tokens + b;
  };
  const u32 batch = last_at_most<u32>(p.batch, slot, start);
  const u32 begin = start(batch);
  const u32 end = start(batch + 1);
  return {batch, 1, begin, begin <= slot && slot < end ? end - begin : 0};
}

/// For an index of the span.
HF_INLINE TileCoord place_in(BatchSpan span, u32 section, Tiling tiling, int heads, u32 index) {
  const u32 groups = heads / tiling.heads;
  const u32 columns = span.sequences * groups;
  index -= span.first_slot * groups;
  section = least(section, columns);
  // The last section takes what is left over, which alone would end the launch with a few long work tiles.
  u32 first_column = index / (section * span.blocks) * section;
  if (first_column + section > columns) first_column -= section;
  const u32 width = first_column + 2 * section > columns ? columns - first_column : section;
  index -= first_column * span.blocks;
  const u32 column = first_column + index % width;
  return {static_cast<int>(span.first_batch + column / groups),
          static_cast<int>(column % groups) * tiling.heads,
          static_cast<int>(span.blocks - 1 - index / width)};
}

/// The index that a persistent block takes in its round `round`, going back and forth so that the blocks
/// with the longest work tiles in one round get the shortest in the next.
HF_INLINE constexpr u32 strided_index(u32 block, u32 blocks, u32 round) {
  return round * blocks + (round % 2 == 0 ? block : blocks - 1 - block);
}

}  // namespace hotforge::attention
