// The kernel that follows under split-KV. It has a block for each slot, and those of one work tile's parts
// share the merging.
#pragma once

#include "templates/attention/common/store.cuh"
#include "templates/attention/sm90/pipeline.cuh"
#include "templates/common/merge_parts.cuh"

namespace hotforge::attention::fa3 {

template <class Whole, class T = Slice<Whole>>
struct Combiner : LaunchBounds<32 * kMergingWarps, 4> {
  HF_INLINE static void run(const Params& p) {
    ptx::let_next_kernel_start();
    ptx::wait_for_previous_kernel();
    u32& filled = p.schedule.counters[kFirstSlotCounter + blockIdx.x];
    const Work work = p.cut_work[blockIdx.x];
    // It waits for both loads at once.
    if (__syncthreads_or(filled != 0 && work.parts != 0) == 0) return;
    if (threadIdx.x == 0) filled = 0;

    const AttentionParams& a = p.attention;
    const float scale = scale_of<T>(a, work);
    const auto first = static_cast<int>(work.first_slot);
    PartMerger<kSlots, typename T::Output> merger{p.partials, first,      first + 1,
                                                  1,          work.parts, scale * kLog2E};
    const int last = work.queries - 1;
    const int rows = last / kLayout<T>.tokens * 64 + (last % kLayout<T>.tokens + 1) * T::kSettings.pack;
    const int warp = work.part * kMergingWarps + static_cast<int>(threadIdx.x / 32);
    merger.run(rows, warp, work.parts * kMergingWarps,
               [&](int index, RowTotal total, bool once) -> Destination {
                 const Row row = row_at<T>(index / 64, index % 64);
                 if (row.token >= work.queries) return {};
                 const int head = work.head + row.head;
                 const RowResult result =
                     finish_row(total.reference * scale, total.sum, sink_of<typename T::Element>(a, head));
                 if (once && a.lse.data != nullptr)
                   *reinterpret_cast<float*>(a.lse.at(work.batch, work.q_row + row.token, head)) = result.lse;
                 return {a.out.at(work.batch, work.q_row + row.token, head) +
                             work.slice * T::kValueDepth * sizeof(typename T::Output),
                         kE4m3<T> ? result.factor * work.value_descale : result.factor};
               });
  }

 private:
  static constexpr Slots kSlots = kLayout<T>.slots;
};

}  // namespace hotforge::attention::fa3
