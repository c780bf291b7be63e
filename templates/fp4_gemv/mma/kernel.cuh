// The mma family: decoded weights are the A operand of mma.sync, and tokens are the columns of B.
// A block takes one split of K, and layout.cuh says how its warps share it. One wave of blocks strides
// over the tiles, so that the whole GPU reads one region of memory at a time.
#pragma once

#include "templates/fp4_gemv/mma/loads.cuh"
#include "templates/ptx/mma.cuh"

namespace hotforge::gemv::mma {

/// An MMA takes eight tokens.
template <class T>
constexpr int kGroups = ceil_div(T::kTokens, 8);
/// The words of codes that a lane decodes in one row of a unit, and the octets that they meet.
constexpr int kWords = 8;

HF_INLINE int lane_g() { return ptx::lane() / 4; }
HF_INLINE int lane_t() { return ptx::lane() % 4; }

/// A warp's activations as B operands, in registers if they fit and otherwise in shared memory.
template <class T>
class BOperands {
 public:
  /// The copies must have landed.
  HF_INLINE BOperands(u8* shared, int warp) : buffer_(shared + kLayout<T>.activations(warp)) {
    __syncwarp();
    if constexpr (kLayout<T>.held) {
#pragma unroll
      for (int i = 0; i < kLayout<T>.slabs * kGroups<T> * kWords; ++i)
        held_[i] = in_decoded_order(stored(i / kWords / kGroups<T>, i / kWords % kGroups<T>, i % kWords));
    } else {
      auto* const octets = reinterpret_cast<Octet*>(buffer_) + ptx::lane();
#pragma unroll 4
      for (int i = 0; i < kLayout<T>.slabs * T::kTokens; ++i)
        octets[32 * i] = in_decoded_order(Octet(octets[32 * i]));
    }
  }

  HF_INLINE Octet at(int slab, int group, int word) const {
    if constexpr (kLayout<T>.held) return held_[(slab * kGroups<T> + group) * kWords + word];
    return stored(slab, group, word);
  }

 private:
  /// With fewer than eight tokens, B's spare columns repeat them.
  HF_INLINE Octet stored(int slab, int group, int word) const {
    const int offset =
        activation_offset(lane_g() % T::kTokens, 32 * lane_t() + word % 2 * 16) + word / 2 * 128;
    return *reinterpret_cast<const Octet*>(buffer_ + (slab * T::kTokens + 8 * group) * 2 * kSlab + offset);
  }

  u8* buffer_;
  Octet held_[kLayout<T>.held ? kLayout<T>.slabs * kGroups<T> * kWords : 1];
};

/// A lane's share of a unit: four scale blocks of each of two rows.
struct Fragment {
  BlockCodes codes[2][4];
  uint4 scales[2];

  HF_INLINE explicit Fragment(const u8* unit) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      scales[r] = *reinterpret_cast<const uint4*>(unit + scale_offset(lane_g(), 0) + 8 * r * kSlabScaleBytes);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u8* const upper = unit + code_offset(lane_g(), 32 * i + 8 * lane_t());
        codes[r][i] = *reinterpret_cast<const BlockCodes*>(upper + 8 * r * kSlabCodeBytes);
      }
    }
  }
};

/// Two accumulators, so that an MMA never waits for the one just before it.
template <class T>
struct Sums {
  using Element = typename T::Element;
  float d[2][4] = {};

  HF_INLINE void add(const Fragment& fragment, const BOperands<T>& x, int slab) {
    const u32 pick = 0x0400 + 0x0101 * lane_t();  // byte t of two words, to bytes 0 and 2
    u32 scales[2][2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      scales[r][0] = decode_scales<Element>(__byte_perm(fragment.scales[r].x, fragment.scales[r].y, pick));
      scales[r][1] = decode_scales<Element>(__byte_perm(fragment.scales[r].z, fragment.scales[r].w, pick));
    }
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const int block = word / 2;
      u32 w[2][4];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        decode_word<Element>(fragment.codes[r][block].words[word % 2],
                             broadcast(scales[r][block / 2], block % 2), w[r]);
      }
#pragma unroll
      for (int group = 0; group < kGroups<T>; ++group) {
        const Octet b = x.at(slab, group, word);
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          const u32 a[4] = {w[0][i], w[1][i], w[0][i + 1], w[1][i + 1]};
          ptx::mma<Element>(d[kGroups<T> == 1 ? i / 2 : group], a, b.pairs[i], b.pairs[i + 1]);
        }
      }
    }
  }

  HF_INLINE void store(u8* to) const {
    const auto at = [&](int group, int i) { return kGroups<T> == 1 ? d[0][i] + d[1][i] : d[group][i]; };
#pragma unroll
    for (int i = 0; i < least(T::kTokens, 2) * kGroups<T>; ++i) {
      const int token = i / 2 * 8 + 2 * lane_t() + i % 2;
      if (token >= T::kTokens) continue;
      *reinterpret_cast<float2*>(to + sum_offset(token, lane_g())) = {at(i / 2, i % 2), at(i / 2, i % 2 + 2)};
    }
  }
};

template <class T>
HF_INLINE float& partial(const Params& p, int split, int token, int n) {
  return p.partials[static_cast<i64>(split * T::kTokens + token) * T::kN + n];
}

template <class T>
struct Kernel : LaunchBounds<32 * T::kSettings.warps, T::kSettings.resident()> {
  HF_INLINE static void run(const Params& p) {
    u8* const shared = ptx::shared_at<u8>(0);
    const int warp = ptx::uniform(static_cast<int>(threadIdx.x / 32));
    const int first_token = p.first_token + static_cast<int>(blockIdx.z) * T::kTokens;
    const int first_row = static_cast<int>(blockIdx.x / T::kSettings.splits) * kTileRows;
    u8* const ring = shared + kLayout<T>.ring(warp);
    WeightStream<T> weights(p, warp, first_row);

    // Activations are needed first, so they go first unless they must wait and weights need not.
    const auto start = [&] {
      ptx::wait_for_previous_kernel();
      fetch_activations<T>(p, shared, warp, first_token);
    };
    if (!p.constant_weights) start();
#pragma unroll 1
    for (int stage = 0; stage < T::kSettings.stages; ++stage) weights.fetch(p, ring + stage * kUnitBytes);
    if (p.constant_weights) start();
    ptx::let_next_kernel_start();
    prefetch_global_scale(p, first_row);
    p.constant_weights ? ptx::wait_copies<0>() : ptx::wait_copies<T::kSettings.stages>();
    const BOperands<T> x(shared, warp);

    int stage = 0;
    int tile = 0;
#pragma unroll 1
    for (int row = first_row; row < T::kN; row += p.row_step) {
      // A unit moves to registers before it is decoded, so that its place is refilled at once.
      Sums<T> sums;
      constexpr int kUnroll = kLayout<T>.held ? kLayout<T>.slabs : 1;
#pragma unroll kUnroll
      for (int slab = 0; slab < kLayout<T>.slabs; ++slab) {
        u8* const unit = ring + stage * kUnitBytes;
        stage = stage + 1 == T::kSettings.stages ? 0 : stage + 1;
        ptx::wait_copies<T::kSettings.stages - 1>();
        __syncwarp();
        const Fragment fragment(unit);
        __syncwarp();
        weights.fetch(p, unit);
        sums.add(fragment, x, slab);
      }

      // Once a batch: the first barrier ends the last gathering, and the second starts this one.
      if (tile == 0 && row != first_row) __syncthreads();
      sums.store(shared + kLayout<T>.sums(warp, tile));
      if (++tile == T::kSettings.batch || row + p.row_step >= T::kN) {
        __syncthreads();
        gather(p, shared, first_token, row - (tile - 1) * p.row_step);
        tile = 0;
      }
    }
  }

  /// Adds up the warps' sums for a batch of tiles, in a fixed order, and passes them on.
  HF_INLINE static void gather(const Params& p, const u8* shared, int first_token, int first_row) {
    constexpr int kCount = T::kSettings.batch * T::kTokens * kTileRows;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < kCount; i += 32 * T::kSettings.warps) {
      const int row = i % kTileRows;
      const int token = i / kTileRows % T::kTokens;
      const int tile = i / kTileRows / T::kTokens;
      const int n = first_row + tile * p.row_step + row;
      if (n >= T::kN || first_token + token >= p.end_token) continue;
      const float scale = T::kSettings.splits == 1 ? T::Epilogue::scale(p, n) : 1;
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < T::kSettings.warps; ++warp)
        sum += *reinterpret_cast<const float*>(shared + kLayout<T>.sums(warp, tile) + sum_offset(token, row));
      if constexpr (T::kSettings.splits == 1) {
        T::Epilogue::finish(p, first_token + token, n, sum * kDecodeFactor * scale);
      } else {
        partial<T>(p, blockIdx.x % T::kSettings.splits, token, n) = sum;
      }
    }
  }

  /// Spares gather() a trip to DRAM at the very end of the kernel.
  HF_INLINE static void prefetch_global_scale(const Params& p, int first_row) {
    const auto thread = static_cast<int>(threadIdx.x);
    const int n = first_row + thread / kTileRows * p.row_step + thread % kTileRows;
    if (p.global_scale.data != nullptr && n < T::kN && (p.global_scale.stride != 0 || thread == 0))
      ptx::prefetch_l2(p.global_scale.row(n));
  }
};

/// Adds up the splits of K. blockIdx.y is the token.
template <class T>
struct Join : LaunchBounds<kJoinThreads> {
  HF_INLINE static void run(const Params& p) {
    if constexpr (T::kSettings.splits > 1) {
      ptx::let_next_kernel_start();
      ptx::wait_for_previous_kernel();
      const auto n = static_cast<int>(blockIdx.x * kJoinThreads + threadIdx.x);
      const auto token = static_cast<int>(blockIdx.y);
      if (n >= T::kN) return;
      const float scale = T::Epilogue::scale(p, n);
      float sum = 0;
#pragma unroll 16
      for (int split = 0; split < T::kSettings.splits; ++split)
        sum += __ldcg(&partial<T>(p, split, token, n));
      T::Epilogue::finish(p, p.first_token + token, n, sum * kDecodeFactor * scale);
    }
  }
};

}  // namespace hotforge::gemv::mma
