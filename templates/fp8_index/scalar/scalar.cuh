// The scalar indexer: a matrix product tiled through shared memory, for any GPU, dtype and shape.
//
// A step is 128 keys, four for each lane. Each of the eight warps takes eight heads of one token at a time.
#pragma once

#include "templates/common/numeric.cuh"
#include "templates/fp8_index/common/schedule.cuh"

namespace hotforge::indexer::scalar {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kLaneKeys = 4;
constexpr int kStep = 32 * kLaneKeys;
constexpr int kWarpHeads = 8;
/// The part of the depth that is in shared memory at once.
constexpr int kSlice = 32;

/// With few heads, several tokens share a step's keys.
HF_INLINE int warps_per_token(int heads) { return least(ceil_div(heads, kWarpHeads), int{kWarps}); }
HF_INLINE Tiling tiling_for(int heads) { return {kWarps / warps_per_token(heads), kStep}; }

/// Rows are padded to spread the transposing writes over the banks.
struct alignas(16) Tiles {
  float k[kSlice][kStep + 4];
  float q[kSlice][kWarps * kWarpHeads + 4];
  float sums[kWarps][kStep];
  /// Where each key starts; null past the sequence's end.
  const void* rows[kStep];
  float scales[kStep];
};

struct Registers {
  float dots[kWarpHeads][kLaneKeys];
  float sums[kLaneKeys];
};

/// Scores one step. `each(f)` runs f(thread, that thread's Registers) on the whole block, then a barrier.
template <class Element>
class Step {
 public:
  HF_INLINE Step(const IndexParams& p, const WorkTile& work, int step, Tiles& tiles)
      : p_(p),
        work_(work),
        tiles_(tiles),
        first_key_(work.first_key + step * kStep),
        warps_(warps_per_token(p.heads)) {}

  HF_INLINE void run(const auto& each) const {
    each([&](int thread, Registers& r) {
      r = {};
      if (thread < kStep) locate_key(thread);
    });
    for (int head = 0; head < p_.heads; head += warps_ * kWarpHeads) {
      for (int depth = 0; depth < p_.depth; depth += kSlice) {
        each([&](int thread, Registers&) { load_slice(thread, head, depth); });
        each([&](int thread, Registers& r) { multiply(thread, r); });
      }
      each([&](int thread, Registers& r) { weigh(thread, head, r); });
    }
    each([&](int thread, Registers&) { store(thread); });
  }

 private:
  struct Column {
    int token;
    int head;
    bool present;
  };

  /// The i-th of a warp's heads, in the pass that starts at `first_head`.
  HF_INLINE Column column(int warp, int first_head, int i) const {
    const int token = work_.tokens.begin + warp / warps_;
    const int head = first_head + warp % warps_ * kWarpHeads + i;
    return {token, head, token < work_.tokens.end && head < p_.heads};
  }

  HF_INLINE void locate_key(int index) const {
    const Sequence& s = work_.sequence;
    const int key = first_key_ + index;
    tiles_.rows[index] = nullptr;
    if (key >= s.keys) return;
    const bool paged = p_.page_table != nullptr;
    const int page = paged ? p_.page_at(s.index, key / p_.page) : 0;
    const int row = paged ? key % p_.page : s.first_key + key;
    tiles_.rows[index] = static_cast<const Element*>(p_.k) + page * p_.k_page + row * p_.k_row;
    tiles_.scales[index] = p_.k_s[page * p_.k_s_page + row];
  }

  HF_INLINE void load_slice(int thread, int first_head, int first_depth) const {
    const int warp = thread / 32;
    const int lane = thread % 32;
    const int depth = first_depth + lane;
    const auto element = [&](const Element* row) {
      return row != nullptr && depth < p_.depth ? static_cast<float>(row[depth]) : 0.0F;
    };
#pragma unroll 8
    for (int key = warp; key < kStep; key += kWarps)
      tiles_.k[lane][key] = element(static_cast<const Element*>(tiles_.rows[key]));
      // Unrolled further, it spills under NVRTC 12.4.
#pragma unroll 4
    for (int i = 0; i < kWarpHeads; ++i) {
      const Column c = column(warp, first_head, i);
      tiles_.q[lane][warp * kWarpHeads + i] =
          element(c.present ? static_cast<const Element*>(p_.q) + c.token * p_.q_token + c.head * p_.q_head
                            : nullptr);
    }
  }

  HF_INLINE void multiply(u32 thread, Registers& r) const {
#pragma unroll 8
    for (int depth = 0; depth < kSlice; ++depth) {
      const float* const q = &tiles_.q[depth][thread / 32 * kWarpHeads];
      const float* const k = &tiles_.k[depth][thread % 32 * kLaneKeys];
#pragma unroll
      for (int i = 0; i < kWarpHeads * kLaneKeys; ++i)
        r.dots[i / kLaneKeys][i % kLaneKeys] += q[i / kLaneKeys] * k[i % kLaneKeys];
    }
  }

  HF_INLINE void weigh(int thread, int first_head, Registers& r) const {
#pragma unroll
    for (int i = 0; i < kWarpHeads; ++i) {
      const Column c = column(thread / 32, first_head, i);
      const float weight = c.present ? p_.q_s[c.token * p_.q_s_token + c.head] : 0.0F;
#pragma unroll
      for (int key = 0; key < kLaneKeys; ++key) {
        // Unlike fmaxf, this keeps a NaN.
        if (c.present) r.sums[key] += weight * most(r.dots[i][key], 0.0F);
        r.dots[i][key] = 0;
      }
    }
#pragma unroll
    for (int key = 0; key < kLaneKeys; ++key)
      tiles_.sums[thread / 32][thread % 32 * kLaneKeys + key] = r.sums[key];
  }

  HF_INLINE void store(int thread) const {
    const int index = thread % kStep;
    for (int i = thread / kStep; i < work_.tokens.size(); i += kThreads / kStep) {
      const int token = work_.tokens.begin + i;
      const Range keys = p_.visible(work_.sequence, token);
      const int key = first_key_ + index;
      if (key < keys.begin || key >= keys.end) continue;
      float sum = 0;
      for (int warp = i * warps_; warp < (i + 1) * warps_; ++warp) sum += tiles_.sums[warp][index];
      p_.out[token * p_.out_token + p_.first_column(keys) + (key - keys.begin)] = sum * tiles_.scales[index];
    }
  }

  const IndexParams& p_;
  const WorkTile& work_;
  Tiles& tiles_;
  int first_key_;
  int warps_;
};

}  // namespace hotforge::indexer::scalar
