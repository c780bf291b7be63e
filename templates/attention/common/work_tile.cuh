// A work tile: some queries of some heads, against the keys that they may see.
#pragma once

#include "templates/attention/common/mask.cuh"

namespace hotforge::attention {

struct alignas(16) WorkTile {
  /// At least 1: a work tile with no visible key still takes one, wholly masked, so that kernels need no
  /// path of their own for it. 0 marks the end of the work.
  int key_tiles;
  /// The first key tile's first key.
  int origin;
  /// Keys inside every query's range.
  Range common;
  /// Keys inside some query's range. No others may be read.
  Range keys;
  /// The first query's position, its index in the sequence, and its row in Q.
  int position;
  int query;
  int q_row;
  int queries;
  int batch;
  /// The first query head.
  int head;
  int kv_slot;
  int kv_row;
  /// For split-KV, from cut(): where the first part keeps its results, which part this is, and of how many.
  u32 first_slot;
  u8 part;
  u8 parts;
  /// Which slice of V's columns.
  u8 slice;
};

/// A work tile's place in the batch. `block` counts tiles of queries within the sequence.
struct TileCoord {
  int batch;
  int head;
  int block;
};

/// How a kernel cuts the work.
struct Tiling {
  /// Query tokens in a work tile, and heads.
  int tokens;
  int heads;
  int bn;
  /// Key tiles start at multiples of this, unless all the keys lie between two such multiples.
  int alignment = 1;
};

/// The result has no key tiles if the place is past the sequence's last query.
template <class M>
HF_INLINE WorkTile make_work_tile(const AttentionParams& p, Tiling tiling, TileCoord place) {
  const Sequence sequence = sequence_of(p, place.batch);
  WorkTile work{};
  work.query = place.block * tiling.tokens;
  work.queries = least(sequence.queries - work.query, tiling.tokens);
  if (work.queries <= 0) return work;
  work.position = sequence.start + work.query;
  work.q_row = sequence.q_row + work.query;
  work.batch = place.batch;
  work.head = place.head;
  work.kv_slot = sequence.kv_slot;
  work.kv_row = sequence.kv_row;

  const int last = work.position + work.queries - 1;
  work.keys = within(keys_of_any<M>(p.mask, place.batch, work.position, last), sequence.keys);
  work.common = within(keys_of_all<M>(p.mask, place.batch, work.position, last), sequence.keys);
  const int aligned =
      work.keys.begin - static_cast<int>(static_cast<u32>(work.keys.begin) % tiling.alignment);
  work.origin = work.keys.end - aligned < tiling.alignment ? work.keys.begin : aligned;
  work.key_tiles = most(static_cast<int>(ceil_div<u32>(work.keys.end - work.origin, tiling.bn)), 1);
  return work;
}

/// Narrows a work tile to one part of its key tiles, which are as long as those of a work tile with `longest`
/// would be. So a short one has fewer parts than asked for, and the others get no key tiles.
HF_INLINE void cut(WorkTile& work, Tiling tiling, u32 first_slot, u32 part, u32 parts, int longest = 0) {
  if (work.key_tiles == 0) return;
  const u32 each = ceil_div<u32>(most(work.key_tiles, longest), parts);
  const auto first = static_cast<int>(least<u32>(part * each, work.key_tiles));
  work.first_slot = first_slot;
  work.part = part;
  work.parts = ceil_div<u32>(work.key_tiles, each);
  work.origin += first * tiling.bn;
  work.key_tiles = least(work.key_tiles - first, static_cast<int>(each));
}

/// What the mask's filter says of the work tile's key tile `index`.
template <class M>
HF_INLINE Visible classify_tile(const AttentionParams& p, Tiling tiling, const WorkTile& work, int index) {
  const int first_key = work.origin + index * tiling.bn;
  const Tile tile{work.batch,
                  work.head,
                  work.head + tiling.heads - 1,
                  work.query,
                  work.query + work.queries - 1,
                  work.position,
                  work.position + work.queries - 1,
                  most(first_key, work.keys.begin),
                  least(first_key + tiling.bn, work.keys.end) - 1};
  return tile.first_key <= tile.last_key ? M::classify(p.mask, tile) : Visible::none;
}

}  // namespace hotforge::attention
