// Brings rows of the cache into a swizzled tile of 16-bit values, in which the rotary part follows the latent
// part. Eight lanes take a row. A key that is skipped becomes zeros and is never read: a weight of 0 would not
// cancel a NaN.
#pragma once

#include "templates/common/swizzle.cuh"
#include "templates/latent_attention/common/walk.cuh"
#include "templates/ptx/convert.cuh"
#include "templates/ptx/math.cuh"
#include "templates/ptx/shared.cuh"

namespace hotforge::latent {

/// Copies a row's columns from kFirst to kEnd, and its rotary part if kRotary, with seven other lanes.
/// `to` is where this lane's first 16 bytes of the row would go.
template <class T, SwizzledTile kTile, int kFirst, int kEnd, bool kRotary>
HF_INLINE void copy_row(u32 to, const char* latent, const char* rotary, bool present) {
  const int byte = ptx::lane() % 8 * 16;
  latent += byte;
  // Otherwise each copy gets an address of its own, in place of a constant offset.
  asm volatile("" : "+l"(latent));
#pragma unroll
  for (int panel = kFirst / 64; panel < kEnd / 64; ++panel)
    ptx::copy_async(to + panel * kTile.panel_bytes(), latent + 128 * panel, present);
  if (kRotary && byte < 2 * kRotaryDepth<T>)
    ptx::copy_async(to + kTile.bytes(2 * T::kValueDepth), rotary + byte, present);
}

/// One of `kWarps` warps, each of which has an equal run of a tile's keys.
template <class T, int kKeys, int kWarps>
class Loader {
 public:
  static constexpr SwizzledTile kTile{kKeys, 128};
  static constexpr int kOwnKeys = kKeys / kWarps;

  /// One key's entry in the table, which may still be on its way.
  struct Found {
    u32 entry;
    u32 key;
  };

  HF_INLINE explicit Loader(int warp) : first_key_(warp * kOwnKeys) {}

  HF_INLINE Found look_up(const Params& p, const Segment& segment, int tile) const {
    const int key = tile * kKeys + first_key_ + ptx::lane() % kOwnKeys;
    return {key < segment.keys ? entry_of<T::kSparse>(p, segment.rows.outer, segment.rows.token, key) : ~0U,
            static_cast<u32>(key)};
  }

  HF_INLINE static Place place(const Params& p, Found found) { return place_of<T::kSparse>(p, found.entry, found.key); }

  /// A bit for each of the warp's keys that is not skipped.
  HF_INLINE static u32 present(const Params& p, Place place) {
    return __ballot_sync(ptx::kAllLanes, place.page < p.pages && ptx::lane() < kOwnKeys);
  }

  /// Brings the warp's rows into L2.
  HF_INLINE static void prefetch(const Params& p, Place place) {
    if (place.page >= p.pages || ptx::lane() >= kOwnKeys) return;
    constexpr int kSize = sizeof(typename T::KvElement);
    constexpr int kLatentBytes = T::kValueDepth * kSize + (kScaled<T> ? 16 : 0);
    constexpr int kRotaryBytes = kRotaryDepth<T> * (kScaled<T> ? 2 : kSize);
    const bool joined = p.cache.rotary.data == p.cache.latent.data + kLatentBytes;
    ptx::prefetch_bytes(row_at(p.cache.latent, place), kLatentBytes + (joined ? kRotaryBytes : 0));
  }

  /// Fills the latent columns from kFirst to kEnd, and the rotary ones if kRotary, of the tile at `offset`.
  /// acquire() waits until they may be written. A 16-bit cache is copied asynchronously.
  template <int kFirst, int kEnd, bool kRotary>
  HF_INLINE void copy(const Params& p, Place own, int offset, auto acquire) const {
    if constexpr (kNarrow<T>) {
      Narrow<(kEnd - kFirst) / kScaledTogether> rows[kPasses]{};
      for_each_row(own, [&](int pass, int /*row*/, Place place) {
        if (place.page < p.pages) rows[pass].template load<kFirst, kRotary>(p, place);
      });
      acquire();
      for_each_row(own, [&](int pass, int row, Place /*place*/) { rows[pass].template store<kFirst, kRotary>(offset, row); });
    } else {
      acquire();
      for_each_row(own, [&](int /*pass*/, int row, Place place) {
        copy_row<T, kTile, kFirst, kEnd, kRotary>(ptx::address_at(offset + kTile.offset(row, ptx::lane() % 8)),
                                                  row_at(p.cache.latent, place), row_at(p.cache.rotary, place),
                                                  place.page < p.pages);
      });
    }
  }

 private:
  using Element = typename T::Element;
  static constexpr int kPasses = kOwnKeys / 4;

  HF_INLINE void for_each_row(Place own, auto visit) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int key = 4 * pass + ptx::lane() / 8;
      visit(pass, first_key_ + key,
            Place{__shfl_sync(ptx::kAllLanes, own.page, key), __shfl_sync(ptx::kAllLanes, own.key, key)});
    }
  }

  /// A lane's share of an 8-bit row: 16 values of each 128, and 8 rotary ones.
  template <int kGroups>
  struct Narrow {
    uint4 values[kGroups];
    float scales[kGroups];
    Select<kScaled<T>, uint4, uint2> rotary;

    template <int kFirst, bool kRotary>
    HF_INLINE void load(const Params& p, Place place) {
      const int piece = ptx::lane() % 8;
      const char* const row = row_at(p.cache.latent, place);
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        values[i] = __ldg(reinterpret_cast<const uint4*>(row + kFirst + i * kScaledTogether) + piece);
        if constexpr (kScaled<T>)
          scales[i] = __ldg(reinterpret_cast<const float*>(row + T::kValueDepth) + kFirst / kScaledTogether + i);
      }
      if (kRotary && 8 * piece < kRotaryDepth<T>)
        rotary = __ldg(reinterpret_cast<const decltype(rotary)*>(row_at(p.cache.rotary, place)) + piece);
    }

    template <int kFirst, bool kRotary>
    HF_INLINE void store(int offset, int row) const {
      const int piece = ptx::lane() % 8;
      // The two halves of the eight lanes are a panel apart, so they start on different banks.
      const int swapped = piece / 4;
      const u32 first = kTile.offset(row, 2 * piece + swapped);
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        const uint2 low{values[i].x, values[i].y};
        const uint2 high{values[i].z, values[i].w};
        const int group = offset + kTile.bytes(2 * (kFirst + i * kScaledTogether));
        *ptx::shared_at<uint4>(group + first) = widened(swapped != 0 ? high : low, scales[i]);
        *ptx::shared_at<uint4>(group + (first ^ 16)) = widened(swapped != 0 ? low : high, scales[i]);
      }
      if constexpr (kRotary && kRotaryDepth<T> > 0)
        *ptx::shared_at<uint4>(offset + kTile.bytes(2 * T::kValueDepth) + kTile.offset(row, piece)) = widened(rotary);
    }
  };

  HF_INLINE static uint4 each(uint4 four, auto change) {
    return {change(four.x), change(four.y), change(four.z), change(four.w)};
  }

  /// Each product is rounded once.
  HF_INLINE static uint4 widened(uint2 bytes, float scale) {
    const uint4 exact = ptx::widen_eight<Element>(bytes);
    if constexpr (!kScaled<T>) {
      return exact;
    } else if constexpr (kSame<Element, Half>) {
      return each(exact, [&](u32 pair) { return rescaled<Half>(pair, scale); });
    } else {
      // The scale is the sum of two bf16 values, to 16 bits.
      const u32 high = __byte_perm(bit_cast<u32>(scale), 0, 0x3232);
      const float rest = scale - bit_cast<float>(high << 16);
      const u32 low = pack<BFloat16>(rest, rest);
      return each(exact, [&](u32 pair) { return ptx::fma_bf16(pair, high, ptx::fma_bf16(pair, low, 0x80008000)); });
    }
  }

  HF_INLINE static uint4 widened(uint2 e4m3) { return ptx::widen_eight<Element>(e4m3); }
  HF_INLINE static uint4 widened(uint4 bf16) {
    return kSame<Element, Half> ? each(bf16, [](u32 pair) { return rescaled<BFloat16>(pair, 1); }) : bf16;
  }

  template <class From>
  HF_INLINE static u32 rescaled(u32 pair, float scale) {
    const auto half = [&](u32 bits) { return scale * bit_cast<From>(static_cast<u16>(bits)); };
    return pack<Element>(half(pair), half(pair >> 16));
  }

  int first_key_;
};

}  // namespace hotforge::latent
