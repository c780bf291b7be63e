// The shared memory of the tensor-core indexers, and the warps that fill it.
#pragma once

#include "templates/fp8_index/common/layout.cuh"
#include "templates/fp8_index/common/share.cuh"
#include "templates/ptx/tma.cuh"

namespace hotforge::indexer {

using QueryRing = ptx::Ring<kQueryBuffers>;

/// Where one token's scores go.
struct alignas(16) Row {
  /// The place of its first visible key's score.
  float* scores;
  /// A key, counted from the first visible one. It wraps round for earlier keys.
  u32 key;
  u32 visible;

  HF_INLINE void store(u32 ahead, float score) const {
    if (key + ahead >= visible) return;
    // The compiler cannot tell that a pointer kept in shared memory is a global one.
    asm volatile("st.global.f32 [%0], %1;" : : "l"(scores + (key + ahead)), "f"(score));
  }
};

/// All that consumers know of a work tile. Its rows' `key` is the work tile's first.
struct Job {
  Row rows[kMaxWorkTokens];
  /// 0 when the block's work has ended.
  int steps;
};

struct Control {
  Job jobs[kQueryBuffers];
  ShareScratch scratch;
  ptx::Barrier queries_full[kQueryBuffers];
  ptx::Barrier queries_empty[kQueryBuffers];
  ptx::Barrier keys_full[kMaxStages];
  ptx::Barrier keys_empty[kMaxStages];
  /// These three are tcgen05's.
  ptx::Barrier dots_full[kMaxConsumers][2];
  ptx::Barrier dots_empty[kMaxConsumers][2];
  u32 tensor_memory;
};
static_assert(sizeof(Control) <= kControlBytes);

HF_INLINE const float* floats_at(int offset) { return ptx::shared_at<float>(offset); }

/// One arrival for a whole warp.
HF_INLINE void warp_arrive(ptx::Barrier& barrier) {
  __syncwarp();
  if (ptx::elect()) barrier.arrive();
}

template <Layout kLayout>
struct Pipeline {
  using KeyRing = ptx::Ring<kLayout.stages>;
  static constexpr int kStep = kLayout.step();
  static constexpr int kColumns = kLayout.columns();
  static constexpr int kQueryGroups = kLayout.query_groups();
  static constexpr int kBox = kLayout.box();
  static constexpr u32 kPage = most(kLayout.page, 1);
  static constexpr bool kPaged = kLayout.page != 0;

  HF_INLINE static Control& control() { return *ptx::shared_at<Control>(kLayout.control_at()); }

  /// Keys that only one work tile reads make way in L2 for the scores, which a top-k reads next.
  HF_INLINE static u64 policy_for(const Sequence& s) { return ptx::l2_policy(s.tokens.size() <= kLayout.bq); }

  /// One warp. Finding its share takes a block longer than a trip to memory, and a decode is only a few such
  /// trips long. Meanwhile the grid fetches the first keys of every sequence into L2, for whoever gets them.
  HF_INLINE static void fetch_first_keys(const TensorCoreParams& params) {
    // For each block. More would hold up the block's own copies, which queue behind these.
    constexpr int kKeys = 64;
    const IndexParams& p = params.index;
    const u32 box = ptx::lane() * gridDim.x + blockIdx.x;
    const auto index = static_cast<int>(box % p.batch);
    const auto key = static_cast<int>(box / p.batch * kBox);
    if (ptx::lane() * kBox >= kKeys || key >= p.capacity || p.key_starts != nullptr) return;
    const int page = kPaged ? p.page_at(index, key / kPage) : 0;
    const Sequence s = p.sequence(index);
    if (s.tokens.size() <= 0 || key >= p.visible(s, s.tokens.end - 1).end) return;
    const int row = kPaged ? key % kPage : s.first_key + key;
    ptx::tma_prefetch_rows(params.k, row, page, policy_for(s));
#pragma unroll
    for (int i = 0; i < kBox; i += 32) {
      if (key + i < s.keys) ptx::prefetch_l2(p.k_s + page * p.k_s_page + row + i);
    }
  }

  /// Every thread of the block calls this. It ends with a block barrier.
  HF_INLINE static void start_block(const TensorCoreParams& params) {
    const IndexParams& p = params.index;
    Control& c = control();
    const int thread = static_cast<int>(threadIdx.x);
    ptx::let_next_kernel_start();
    // A loading warp arrives once for each lane's floats, and once for its TMA copies.
    if (thread < kLayout.stages) {
      c.keys_full[thread].init(33);
      c.keys_empty[thread].init(4 * kLayout.consumers);
    }
    if (thread < kQueryBuffers) {
      c.queries_full[thread].init(33);
      c.queries_empty[thread].init(4 * kLayout.consumers);
    }
    ptx::fence_barrier_init();
    if (thread == 32) ptx::prefetch_map(params.q);
    if (thread == 64 && p.capacity != 0) ptx::prefetch_map(params.k);
    ptx::wait_for_previous_kernel();

    if (kLayout.key_groups() > 1 && thread >= kLayout.threads() - 32) fetch_first_keys(params);
    __syncwarp();
    find_share<kLayout.threads()>(p, kLayout.tiling(), c.scratch);
  }

  /// One warp: passes on each work tile, with its queries and their weights.
  HF_INLINE static void load_queries(const TensorCoreParams& params) {
    const IndexParams& p = params.index;
    Control& c = control();
    Share share = c.scratch.share;
#pragma unroll 1
    for (QueryRing ring;; ring.advance()) {
      const bool more = share.next(p, kLayout.tiling());
      const WorkTile& work = share.work;
      const int buffer = ring.stage();
      ptx::Barrier& full = c.queries_full[buffer];
      c.queries_empty[buffer].wait(ring.phase() ^ 1);
      if (more) {
        if (ptx::lane() < kQueryGroups) {
          ptx::tma_load(ptx::address_at(kLayout.queries_at(buffer, ptx::lane())), params.q, full, 0, 0,
                        work.tokens.begin + ptx::lane() * kLayout.tokens, 0);
        }
#pragma unroll 1
        for (u32 i = ptx::lane(); i < kQueryGroups * kColumns; i += 32) {
          const int token =
              work.tokens.begin + i / kColumns * kLayout.tokens + kLayout.token_of(i % kColumns);
          const int head = kLayout.head_of(i % kColumns);
          const bool present = token < work.tokens.end && head < kLayout.heads;
          ptx::copy_float(ptx::address_at(kLayout.weights_at(buffer, 0)) + 4 * i,
                          present ? p.q_s + token * p.q_s_token + head : p.q_s, present);
        }
        if (ptx::lane() < kLayout.bq) {
          const int token = work.tokens.begin + ptx::lane();
          const Range keys = token < work.tokens.end ? p.visible(work.sequence, token) : Range{0, 0};
          c.jobs[buffer].rows[ptx::lane()] = {p.out + token * p.out_token + p.first_column(keys),
                                              static_cast<u32>(work.first_key - keys.begin),
                                              static_cast<u32>(keys.size())};
        }
      }
      full.arrive_after_copies();
      __syncwarp();
      if (ptx::lane() == 0) {
        c.jobs[buffer].steps = more ? work.steps : 0;
        full.arrive_expecting(more ? kQueryGroups * kColumns * kLayout.depth : 0);
      }
      if (!more) return ptx::finish_copies();
    }
  }

  /// One warp: loads each work tile's keys and their scales, a tile at a time.
  /// Rows that no copy fills keep stale values, which reach only scores that are never stored.
  HF_INLINE static void load_keys(const TensorCoreParams& params) {
    constexpr int kBoxes = kLayout.bn / kBox;
    // So many lanes share a box's scales.
    constexpr int kLanes = 32 / kBoxes;
    const IndexParams& p = params.index;
    // Scales go by TMA only from large, aligned pages. A ragged sequence may start at any scale.
    const bool whole_boxes = kPaged && kBox >= 64 && (bit_cast<u64>(p.k_s) | 4 * p.k_s_page) % 16 == 0;
    Control& c = control();
    KeyRing ring;
#pragma unroll 1
    for (Share share = c.scratch.share; share.next(p, kLayout.tiling());) {
      const WorkTile& work = share.work;
      const int end = least(work.first_key + work.steps * kStep, work.sequence.keys);
      const u64 policy = policy_for(work.sequence);
      // Each lane holds the page of one of the next 32 boxes, while those of the 32 after are on their way.
      const auto read_table = [&](int first) {
        const int key = first + ptx::lane() * kBox;
        return kPaged && key < end ? p.table_entry(work.sequence.index, key / kPage) : 0;
      };
      int entries = read_table(work.first_key);
      int pages = 0;
#pragma unroll 1
      for (int first = work.first_key; first < end; first += kLayout.bn, ring.advance()) {
        const int first_box = static_cast<u32>(first - work.first_key) / kBox % 32;
        if (kPaged && first_box == 0) {
          pages = p.page_in_pool(entries);
          entries = read_table(first + 32 * kBox);
        }
        const auto page_of = [&](int box) {
          return kPaged ? __shfl_sync(ptx::kAllLanes, pages, first_box + box) : 0;
        };
        const auto row_of = [&](int key) {
          return kPaged ? static_cast<int>(key % kPage) : work.sequence.first_key + key;
        };

        const int stage = ring.stage();
        ptx::Barrier& full = c.keys_full[stage];
        c.keys_empty[stage].wait(ring.phase() ^ 1);
        const int boxes = least<int>(ceil_div<u32>(end - first, kBox), int{kBoxes});
#pragma unroll 4
        for (int box = 0; box < kBoxes; ++box) {
          const int page = page_of(box);
          if (box < boxes && ptx::elect()) {
            const int row = row_of(first + box * kBox);
            ptx::tma_load_rows(ptx::address_at(kLayout.keys_at(stage)) + box * kBox * kLayout.depth, params.k,
                               full, row, page, policy);
            if (whole_boxes) {
              ptx::bulk_load(ptx::address_at(kLayout.scales_at(stage)) + box * kBox * 4,
                             p.k_s + page * p.k_s_page + row, kBox * 4, full, policy);
            }
          }
        }
        if (!whole_boxes) {
          const int own = ptx::lane() / kLanes * kBox + ptx::lane() % kLanes;
          const float* const scales =
              p.k_s + page_of(ptx::lane() / kLanes) * p.k_s_page + row_of(first + own);
#pragma unroll
          for (int i = 0; i < kBox; i += kLanes) {
            if (first + own + i < end)
              ptx::copy_float(ptx::address_at(kLayout.scales_at(stage)) + 4 * (own + i), scales + i, true);
          }
        }
        full.arrive_after_copies();
        if (ptx::elect()) full.arrive_expecting(boxes * kBox * (kLayout.depth + (whole_boxes ? 4 : 0)));
      }
    }
    ptx::finish_copies();
  }

  /// Waits for the next job and returns its steps.
  HF_INLINE static int await_job(QueryRing ring) {
    control().queries_full[ring.stage()].wait(ring.phase());
    return ptx::uniform(control().jobs[ring.stage()].steps);
  }
};

}  // namespace hotforge::indexer
