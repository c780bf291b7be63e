// How a block brings tiles into shared memory.
//
// A row past the work tile's last query or key repeats that one. So memory outside the work tile is never
// read, and the weight 0 of a masked key always meets a finite value.
#pragma once

#include "templates/attention/common/traits.cuh"
#include "templates/attention/sm80/layout.cuh"
#include "templates/ptx/convert.cuh"
#include "templates/ptx/shared.cuh"
#include "templates/ptx/warp.cuh"

namespace hotforge::attention::fa2 {

template <class T>
constexpr Layout kLayout = layout_of(T::kSettings, T::kDepth, T::kValueDepth, kE4m3<T>);

/// Shares out a tile of 16-byte chunks, `kLanes` neighbouring threads to a row. `visit(row, down)` gets each
/// of this thread's rows, and returns a function of `right` that gets each of its chunks in that row.
/// `down` and `right` are constants: the distance from the thread's first chunk.
template <class T, int kRows, int kChunks, int kLanes>
HF_INLINE void for_my_chunks(auto visit) {
  constexpr int kRowsAtOnce = kLayout<T>.threads / kLanes;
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
template <class T, SharedTile kTile>
HF_INLINE void copy_tile(u32 to, auto source_of) {
  const int chunk = static_cast<int>(threadIdx.x % 8);
  const u32 origin = kTile.swizzle().offset(threadIdx.x / 8, chunk);
  for_my_chunks<T, kTile.rows, 2 * kTile.steps(), 8>([&](int row, int down) {
    return [=, from = source_of(row) + 16 * chunk](int right) {
      const bool present = kTile.columns % 16 == 0 || 8 * (chunk + right) < kTile.columns;
      ptx::copy_async(ptx::address_at(to) + kTile.moved(origin, down, right), from + 16 * right, present);
    };
  });
}

template <class T>
HF_INLINE void load_queries(const AttentionParams& p, const WorkTile& work) {
  const char* const first = p.q.at(work.batch, work.q_row, work.head);
  const u32 last = work.queries - 1;
  const auto source_of = [&](u32 row) {
    return first + least(row / T::kSettings.pack, last) * p.q.row + row % T::kSettings.pack * p.q.head;
  };
  constexpr SharedTile kTile = kLayout<T>.q_tile;
  if constexpr (kE4m3Queries<T>) {
#pragma unroll 4
    for (u32 i = threadIdx.x; i < kTile.rows * T::kDepth / 8; i += kLayout<T>.threads) {
      const u32 row = i / (T::kDepth / 8);
      const u32 chunk = i % (T::kDepth / 8);
      const uint2 bytes = reinterpret_cast<const uint2*>(source_of(row))[chunk];
      *ptx::shared_at<uint4>(kTile.swizzle().offset(row, chunk)) =
          ptx::widen_eight<typename T::Element>(bytes);
    }
  } else {
    copy_tile<T, kTile>(0, source_of);
  }
}

/// Rows of e4m3 land outside the stages first, and each thread widens what it copied: once for the block, and
/// with no barrier of its own.
template <class T, bool kValues>
class OperandLoader {
 public:
  HF_INLINE OperandLoader(const AttentionParams& p, const Task& task)
      : p_(p), work_(task.work), view_(kValues ? p.v : p.k), base_(kValues ? task.v : task.k) {}

  HF_INLINE void start(int first_key, u32 stage) const {
    const auto source_of = [&, base = base_, last = work_.keys.end - 1,
                            slot = T::kPage == 0 ? 0 : work_.kv_slot](int row) {
      return place_of<T::kPage>(p_, slot, 0, least(first_key + row, last)).address(base, view_);
    };
    if constexpr (kE4m3<T>) {
      for_my_chunks<T, kTile.rows, kTile.steps(), 4>([&](int row, int down) {
        return [=, from = source_of(row) + threadIdx.x % 4 * 16](int right) {
          ptx::copy_async(ptx::address_at(narrow(down, right)), from + 16 * right, true);
        };
      });
    } else {
      copy_tile<T, kTile>(stage + kOffset, source_of);
    }
  }

  HF_INLINE void finish(u32 stage) const {
    if constexpr (kE4m3<T>) {
      const u32 origin = kTile.swizzle().offset(threadIdx.x / 4, threadIdx.x % 4 * 2);
      for_my_chunks<T, kTile.rows, kTile.steps(), 4>([&](int /*row*/, int down) {
        return [=](int right) {
          const uint4 bytes = *ptx::shared_at<uint4>(narrow(down, right));
          const auto put = [&](int half, u32 a, u32 b) {
            *ptx::shared_at<uint4>(stage + kOffset + kTile.moved(origin, down, 2 * right + half)) =
                ptx::widen_eight<Element>({a, b});
          };
          put(0, bytes.x, bytes.y);
          put(1, bytes.z, bytes.w);
        };
      });
    }
  }

 private:
  using Element = typename T::Element;
  static constexpr SharedTile kTile = kValues ? kLayout<T>.v_tile : kLayout<T>.k_tile;
  /// Where the tile lies in a stage, and where its e4m3 rows land.
  static constexpr u32 kOffset = kValues ? kLayout<T>.k_tile.bytes() : 0;
  static constexpr u32 kNarrow = kValues ? kLayout<T>.narrow_v : kLayout<T>.narrow_k;

  /// Panels of four chunks, so that neighbouring threads have neighbouring chunks.
  HF_INLINE static u32 narrow(int down, int right) {
    return kNarrow + 16 * (threadIdx.x + 4 * down + right * kTile.rows);
  }

  const AttentionParams& p_;
  const WorkTile& work_;
  const Strided& view_;
  const char* const& base_;
};

/// A K/V loader names a type for each operand, made from the parameters and the task. Every thread calls
/// start(first_key, stage) to issue its cp.async copies of a key tile, and finish(stage) once they land.
template <class T>
struct CpAsyncLoader {
  using Keys = OperandLoader<T, false>;
  using Values = OperandLoader<T, true>;
};

}  // namespace hotforge::attention::fa2
