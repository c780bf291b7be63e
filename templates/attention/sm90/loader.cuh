// K/V loaders: how one warp brings a work tile's K, or its V, into shared memory. Rows outside the work
// tile's keys arrive as zeros and are never read from memory: a weight of 0 would not cancel a NaN in V.
//
//   Loader(p, work, view, first_byte)
//                          `view` is K or V, whose rows are read from `first_byte` on
//   look_up(first_key)     starts finding a key tile's rows, a tile ahead of their copy, and does not wait
//   copy<kRowBytes>(map, found, first_key, to, acquire)
//                          acquire() waits for the stage at `to` to be empty, and returns its full barrier
//   kTma                   whether copy() arrives there once for TMA, or once a lane for cp.async
#pragma once

#include "templates/attention/sm90/pipeline.cuh"

namespace hotforge::attention::fa3 {

/// Where a work tile's keys or values lie. A key tile is in pieces of `kRows` keys, each within one page.
template <class T, int kRows>
class KvPieces {
 public:
  static constexpr int kPieces = T::kSettings.bn / kRows;

  /// The lanes that copy a single row together. Eight ask for whole lines, but take twice the shuffles.
  static constexpr int kTeam =
      least(T::kDepth, T::kValueDepth) * sizeof(typename T::KvElement) >= 512 ? 8 : 4;
  static constexpr int kTeams = 32 / kTeam;

  /// Of single rows, a team copies this one in every kTeams. Neighbouring quads take rows four apart, which
  /// the swizzle puts in different banks.
  HF_INLINE static int row_of_team() { return ptx::lane() / 8 + (kTeam == 4 ? ptx::lane() / 4 % 2 * 4 : 0); }
  /// The piece whose page this lane looks up, in every run of 32.
  HF_INLINE static int piece_of_lane() {
    return kRows == 1 ? ptx::lane() % kTeam * kTeams + row_of_team() : kPieces > 1 ? ptx::lane() : 0;
  }

  struct Pages {
    u32 of_run[ceil_div(kPieces, 32)];
  };

  HF_INLINE KvPieces(const AttentionParams& p, const WorkTile& work, const Strided& view, int first_byte)
      : p_(p),
        view_(view),
        keys_{ptx::uniform(work.keys.begin), ptx::uniform(work.keys.end)},
        table_(p.page_table + ptx::uniform(work.kv_slot) * p.page_table_stride),
        start_(view.at(T::kPage == 0 ? work.kv_slot : 0, work.kv_row, work.head / kGroup<T>) + first_byte) {}

  HF_INLINE Pages look_up(int first_key) const {
    Pages pages{};
    if constexpr (T::kPage != 0) {
#pragma unroll
      for (int piece = 0; piece < kPieces; piece += 32) {
        const int key = first_key + (piece + piece_of_lane()) * kRows;
        if ((key < keys_.end) & (key + kRows > keys_.begin))
          pages.of_run[piece / 32] = table_[static_cast<u32>(key) / T::kPage];
      }
    }
    return pages;
  }

  HF_INLINE const char* address(u32 page, int key) const {
    if constexpr (T::kPage != 0) return place_in_page<T::kPage>(p_, page, key).address(start_, view_);
    return start_ + key * view_.row;
  }

  /// The work tile's keys, counted from `key`.
  HF_INLINE Range keys_from(int key) const { return {keys_.begin - key, keys_.end - key}; }

 protected:
  const AttentionParams& p_;
  const Strided& view_;
  Range keys_;
  const u32* table_;
  const char* start_;
};

/// Copies boxes of keys: one for the tile, or one for each page or part of a page.
template <class T>
struct TmaLoader : KvPieces<T, T::kBox> {
  using Boxes = KvPieces<T, T::kBox>;
  using Boxes::Boxes;
  static constexpr bool kTma = true;

  template <int kRowBytes>
  HF_INLINE void copy(const TensorMap& map, auto pages, int first_key, u32 to, auto acquire) const {
    constexpr SwizzledTile kTile = kLayout<T>.kv_tile;
    const int key = first_key + Boxes::piece_of_lane() * T::kBox;
    const i64 offset = Boxes::address(pages.of_run[0], key) - Boxes::view_.data;
    const Clip mine = clip(T::kBox, offset, Boxes::view_.row, Boxes::keys_from(key));
    ptx::Barrier& full = acquire();
    if (ptx::elect()) full.arrive_expecting(kTile.bytes(kRowBytes));
#pragma unroll 2
    for (int box = 0; box < Boxes::kPieces; ++box) {
      const int window = __shfl_sync(ptx::kAllLanes, mine.window, box);
      const int low = __shfl_sync(ptx::kAllLanes, mine.low, box);
      const int high = __shfl_sync(ptx::kAllLanes, mine.high, box);
      if (ptx::elect()) {
#pragma unroll
        for (int panel = 0; panel < kTile.panels(kRowBytes); ++panel) {
          ptx::tma_load(to + panel * kTile.panel_bytes() + box * T::kBox * kTile.width, map, full,
                        panel * kTile.width / sizeof(typename T::KvElement), window, low, high);
        }
      }
    }
  }
};

/// Copies single rows by cp.async, for pages too small or odd for boxes. A row that is not the work tile's is
/// not read, so its address may be anything.
template <class T>
struct GatherLoader : KvPieces<T, 1> {
  using Rows = KvPieces<T, 1>;
  using Rows::Rows;
  static constexpr bool kTma = false;

  template <int kRowBytes>
  HF_INLINE void copy(const TensorMap& /*map*/, auto pages, int first_key, u32 to, auto acquire) const {
    constexpr SwizzledTile kTile = kLayout<T>.kv_tile;
    constexpr int kTeam = Rows::kTeam;
    // Products read 32 bytes at a time.
    constexpr int kChunks = round_up(kRowBytes, 32) / 16;
    // One warp issues a whole tile, and the time that takes is the limit. So each lane works out a row's
    // address before the stage is free, and has it ready for its team. Rows that are not read get 0.
    u64 addresses[ceil_div(kTile.rows, 32)];
#pragma unroll
    for (int run = 0; run < kTile.rows; run += 32) {
      const int key = first_key + run + Rows::piece_of_lane();
      addresses[run / 32] =
          Rows::keys_.holds(key) ? bit_cast<u64>(Rows::address(pages.of_run[run / 32], key)) : 0;
    }
#pragma unroll
    for (u64& address : addresses) asm volatile("" : "+l"(address));
    ptx::Barrier& full = acquire();
    const int place = ptx::lane() % kTeam;
    const int first_row = Rows::row_of_team();
#pragma unroll
    for (int row = 0; row < kTile.rows; row += Rows::kTeams) {
      const u64 address = __shfl_sync(ptx::kAllLanes, addresses[row / 32], row / Rows::kTeams % kTeam, kTeam);
      const bool wanted = address != 0;
      const char* from = bit_cast<const char*>(address) + 16 * place;
      // Otherwise each copy gets an address of its own, in place of a constant offset.
      asm volatile("" : "+l"(from));
#pragma unroll
      for (int chunk = 0; chunk < kChunks; chunk += kTeam) {
        // The swizzle repeats every 8 rows and 128 bytes.
        const u32 offset =
            kTile.offset(first_row + row % 8, chunk % 8 + place) + kTile.offset(row / 8 * 8, chunk / 8 * 8);
        if (chunk + kTeam <= kChunks || chunk + place < kChunks) {
          const bool inside = 16 * (chunk + kTeam) <= kRowBytes || 16 * (chunk + place) < kRowBytes;
          ptx::copy_async(to + offset, from + 16 * chunk, wanted && inside);
        }
      }
    }
    full.arrive_after_copies();
  }
};

}  // namespace hotforge::attention::fa3
