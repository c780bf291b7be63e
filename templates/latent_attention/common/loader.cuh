// Brings rows of the cache into a swizzled tile of 16-bit values, in which the rotary part follows the latent
// part. Eight lanes take a row. A key that is skipped becomes zeros and is never read: a weight of 0 would
// not cancel a NaN.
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

  HF_INLINE static Place place(const Params& p, Found found) {
    return place_of<T::kSparse>(p, found.entry, found.key);
  }

  /// A bit for each of the warp's keys that is not skipped.
  HF_INLINE static u32 present(const Params& p, Place place) {
    return __ballot_sync(ptx::kAllLanes, place.page < p.pages && ptx::lane() < kOwnKeys);
  }

  /// Starts copying the latent columns from kFirst to kEnd into the tile at `offset`. Their scales go to
  /// `scales`, which has 16 bytes a key, and with the first goes the rotary part. A lane's 8-bit values land
  /// where it will put some of their widened forms.
  template <int kFirst, int kEnd>
  HF_INLINE void copy(const Params& p, Place own, int offset, int scales) const {
    const int piece = ptx::lane() % 8;
#pragma unroll 2
    for (int four = 0; four < kOwnKeys; four += 4) {
      const int key = four + ptx::lane() / 8;
      const Place place{__shfl_sync(ptx::kAllLanes, own.page, key),
                        __shfl_sync(ptx::kAllLanes, own.key, key)};
      const bool present = place.page < p.pages;
      const int row = first_key_ + key;
      const char* const latent = row_at(p.cache.latent, place);
      const char* const rotary = row_at(p.cache.rotary, place);
      const u32 to = ptx::address_at(offset + kTile.offset(row, piece));
      if constexpr (!kNarrow<T>) {
        copy_row<T, kTile, kFirst, kEnd, kFirst == 0>(to, latent, rotary, present);
        continue;
      }
#pragma unroll
      for (int column = kFirst; column < kEnd; column += kScaledTogether)
        ptx::copy_async(ptx::address_at(offset + landing(row) + kTile.bytes(2 * column)),
                        latent + column + 16 * piece, present);
      if constexpr (kScaled<T>) {
        constexpr int kScalesAt = 4 * kFirst / kScaledTogether;
        if (kFirst == 0) ptx::copy_async(to + kRotaryAt, rotary + 16 * piece, present);
        if (piece == 0) {
          ptx::copy_async_small<4 * (kEnd - kFirst) / kScaledTogether>(
              ptx::address_at(scales + 16 * row + kScalesAt), latent + T::kValueDepth + kScalesAt, present);
        }
      } else if (kFirst == 0 && 8 * piece < kRotaryDepth<T>) {
        ptx::copy_async_small<8>(to + kRotaryAt, rotary + 8 * piece, present);
      }
    }
  }

  /// Widens the same columns in place, once the warp's copies have landed.
  template <int kFirst, int kEnd>
  HF_INLINE void widen(int offset, int scales) const {
    constexpr int kGroups = (kEnd - kFirst) / kScaledTogether;
    const int piece = ptx::lane() % 8;
    __syncwarp();
#pragma unroll 2
    for (int i = 0; i < kOwnKeys; i += 4) {
      const int row = first_key_ + i + ptx::lane() / 8;
      const auto at = [&](int group, u32 other) {
        return ptx::shared_at<uint4>(offset + (landing(row) ^ other) +
                                     kTile.bytes(2 * (kFirst + group * kScaledTogether)));
      };
      uint4 bytes[kGroups];
      float scale[kGroups]{};
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        bytes[group] = *at(group, 0);
        if constexpr (kScaled<T>)
          scale[group] = ptx::shared_at<float>(scales + 16 * row)[kFirst / kScaledTogether + group];
      }
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint2 low{bytes[group].x, bytes[group].y};
        const uint2 high{bytes[group].z, bytes[group].w};
        *at(group, 0) = widened(piece < 4 ? low : high, scale[group]);
        *at(group, 16) = widened(piece < 4 ? high : low, scale[group]);
      }
      uint4& rotary = *ptx::shared_at<uint4>(offset + kRotaryAt + kTile.offset(row, piece));
      if constexpr (kFirst == 0 && kRotaryDepth < T >> 0 && !kScaled<T>) {
        rotary = ptx::widen_eight<Element>({rotary.x, rotary.y});
      } else if constexpr (kFirst == 0 && kScaled<T> && kSame<Element, Half>) {
        rotary = each(rotary, [](u32 pair) { return rescaled<BFloat16>(pair, 1); });
      }
    }
  }

 private:
  using Element = typename T::Element;
  static constexpr int kRotaryAt = kTile.bytes(2 * T::kValueDepth);

  /// Of a lane's 16 values in a row's first 128. The two halves of the eight lanes are a panel apart, so the
  /// second takes its other chunk first, which is in other banks.
  HF_INLINE static u32 landing(int row) {
    return kTile.offset(row, ptx::lane() % 8 * 2 + ptx::lane() % 8 / 4);
  }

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
      return each(exact,
                  [&](u32 pair) { return ptx::fma_bf16(pair, high, ptx::fma_bf16(pair, low, 0x80008000)); });
    }
  }

  template <class From>
  HF_INLINE static u32 rescaled(u32 pair, float scale) {
    const auto half = [&](u32 bits) { return scale * bit_cast<From>(static_cast<u16>(bits)); };
    return pack<Element>(half(pair), half(pair >> 16));
  }

  int first_key_;
};

}  // namespace hotforge::latent
