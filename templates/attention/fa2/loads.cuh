// How a block brings tiles into shared memory. It needs kSettings and the constants of write_variant.
//
// A row past the item's last query or key repeats that one. So memory outside the item is never read, and
// the weight 0 of a masked key always meets a finite value.
#pragma once

#include "templates/attention/fa2/layout.cuh"
#include "templates/ptx/convert.cuh"
#include "templates/ptx/shared.cuh"
#include "templates/ptx/warp.cuh"

namespace hotforge::attention::fa2 {

constexpr bool kE4m3 = kSame<KvElement, E4M3>;
constexpr Layout kLayout = layout_of(kSettings, kDepth, kValueDepth, kE4m3);

template <class T>
HF_INLINE T& shared(u32 offset) {
  extern __shared__ __align__(1024) char memory[];
  return *reinterpret_cast<T*>(memory + offset);
}

HF_INLINE u32 address_of(u32 offset) { return ptx::shared_address(&shared<char>(0)) + offset; }

/// Shares out a tile of 16-byte chunks, `kLanes` neighbouring threads to a row. `visit(row, down)` gets each
/// of this thread's rows, and returns a function of `right` that gets each of its chunks in that row.
/// `down` and `right` are constants: the distance from the thread's first chunk.
template <int kRows, int kChunks, int kLanes, class Visit>
HF_INLINE void for_my_chunks(Visit visit) {
  constexpr int kRowsAtOnce = kLayout.threads / kLanes;
#pragma unroll
  for (int down = 0; down < kRows; down += kRowsAtOnce) {
    const int row = static_cast<int>(threadIdx.x / kLanes) + down;
    if (down + kRowsAtOnce > kRows && row >= kRows) break;
    const auto visit_chunk = visit(row, down);
#pragma unroll
    for (int right = 0; right < kChunks; right += kLanes) {
      if (threadIdx.x % kLanes + right < kChunks) visit_chunk(right);
    }
  }
}

/// Starts copying a tile of 16-bit values whose rows are at `source_of(row)`. Its padding becomes zeros.
template <SharedTile kTile, class SourceOf>
HF_INLINE void copy_tile(u32 to, SourceOf source_of) {
  const int chunk = static_cast<int>(threadIdx.x % 8);
  const u32 origin = kTile.swizzle().offset(threadIdx.x / 8, chunk);
  for_my_chunks<kTile.rows, 2 * kTile.steps(), 8>([&](int row, int down) {
    return [=, from = source_of(row) + 16 * chunk](int right) {
      const bool present = kTile.columns % 16 == 0 || 8 * (chunk + right) < kTile.columns;
      ptx::copy_async(address_of(to) + kTile.moved(origin, down, right), from + 16 * right, present);
    };
  });
}

HF_INLINE void load_queries(const AttentionParams& p, const Item& item) {
  const char* const first = p.q.at(item.batch, item.q_row, item.head);
  const u32 last = item.queries - 1;
  copy_tile<kLayout.q_tile>(0, [&](u32 row) {
    return first + least(row / kSettings.pack, last) * p.q.row + row % kSettings.pack * p.q.head;
  });
}

/// Loads an item's tiles of K or of V, which lie `kOffset` bytes into a stage. Rows of e4m3 land at `kNarrow`
/// first, where each thread widens what it copied: once for the block, and with no barrier of its own.
template <SharedTile kTile, u32 kOffset, u32 kNarrow>
class KeyLoader {
 public:
  HF_INLINE KeyLoader(const AttentionParams& p, const Item& item, const Strided& view,
                      const char* const& base)
      : p_(p), item_(item), view_(view), base_(base) {}

  HF_INLINE void start(int first_key, u32 stage) const {
    const auto source_of = [&, base = base_, last = item_.keys.end - 1,
                            slot = kPage == 0 ? 0 : item_.kv_slot](int row) {
      const KeyPlace place = place_of<kPage>(p_, slot, 0, least(first_key + row, last));
      return base + static_cast<u32>(place.outer) * view_.outer + static_cast<u32>(place.row) * view_.row;
    };
    if constexpr (kE4m3) {
      for_my_narrow_chunks([&](int row, int down) {
        return [=, from = source_of(row) + threadIdx.x % 4 * 16](int right) {
          ptx::copy_async(address_of(narrow(down, right)), from + 16 * right, true);
        };
      });
    } else {
      copy_tile<kTile>(stage + kOffset, source_of);
    }
  }

  /// Once this thread's copies have landed.
  HF_INLINE void finish(u32 stage) const {
    if constexpr (kE4m3) {
      const u32 origin = kTile.swizzle().offset(threadIdx.x / 4, threadIdx.x % 4 * 2);
      for_my_narrow_chunks([&](int /*row*/, int down) {
        return [=](int right) {
          const uint4 bytes = shared<uint4>(narrow(down, right));
          const auto put = [&](int half, u32 a, u32 b) {
            shared<uint4>(stage + kOffset + kTile.moved(origin, down, 2 * right + half)) = {
                ptx::widen_e4m3<Element>(a, false), ptx::widen_e4m3<Element>(a, true),
                ptx::widen_e4m3<Element>(b, false), ptx::widen_e4m3<Element>(b, true)};
          };
          put(0, bytes.x, bytes.y);
          put(1, bytes.z, bytes.w);
        };
      });
    }
  }

 private:
  template <class Visit>
  HF_INLINE static void for_my_narrow_chunks(Visit visit) {
    for_my_chunks<kTile.rows, kTile.steps(), 4>(visit);
  }

  /// Panels of four chunks, so that neighbouring threads have neighbouring chunks.
  HF_INLINE static u32 narrow(int down, int right) {
    return kNarrow + 16 * (threadIdx.x + 4 * down + right * kTile.rows);
  }

  const AttentionParams& p_;
  const Item& item_;
  const Strided& view_;
  const char* const& base_;
};

}  // namespace hotforge::attention::fa2
