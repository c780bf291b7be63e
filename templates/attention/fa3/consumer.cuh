// A consumer warpgroup: both products and the softmax, for 64 rows of each item.
#pragma once

#include "templates/attention/fa3/parts.cuh"
#include "templates/attention/fa3/softmax.cuh"
#include "templates/attention/store.cuh"
#include "templates/ptx/wgmma.cuh"

namespace hotforge::attention::fa3 {

class Consumer {
 public:
  HF_INLINE Consumer(const Params& p, int index) : params_(p), p_(p.attention), index_(index) {}

  /// A step issues one tile's Q K^T and the previous tile's P V together, and computes the first one's
  /// softmax while the second runs. With `chain` the previous tile may belong to the previous item, so the
  /// tensor cores never drain between items.
  HF_INLINE void run() {
    if (index_ == kConsumers - 1) pass_turn();
    if (!await_item(0)) return;
    if constexpr (kSettings.chain) open_item();
#pragma unroll 1
    for (bool last = false; !last;) {
      if constexpr (!kSettings.chain) open_item();
      bool more = take_scores();
      softmax_.start(scores_, weights_, late_scale(p_));
      // Whether the weights are an item's first, so that their product overwrites the output.
      bool first = true;

#pragma unroll 1
      for (; more; first = false) {
        await_keys();
        take_turn();
        issue_scores(/*q_arriving=*/false);
        await_stage(control().v, v_);
        issue_values(first);
        pass_turn();
        ptx::wgmma_wait<1>();
        more = take_scores();
        softmax_.add<kSettings.overlap>(scores_, weights_, output_, late_scale(p_), [&](bool again) {
          ptx::wgmma_wait<0>();
          ptx::pin(output_);
          control().v.empty[v_.stage()].arrive_as_warp(!again);
        });
        v_.advance();
      }

      const Item& finished = item();
      if constexpr (!kSettings.split) finish_rows(p_, finished, softmax_, {row(0), row(1)}, factor_);
      await_stage(control().v, v_);
      if constexpr (kSettings.chain) last = !await_item(count_);
      if (kSettings.chain && !last) {
        begin_item();
        await_q();
        await_keys();
        take_turn();
        issue_scores(/*q_arriving=*/false);
        issue_values(first);
        pass_turn();
        await_values();
      } else {
        issue_values(first);
        await_values();
      }
      store_item(finished);
      if constexpr (!kSettings.chain) last = !await_item(count_);
    }
  }

 private:
  static constexpr int kDepthSteps = ceil_div(kDepth, 16);
  static constexpr int kStepsPerQkStage = kLayout.qk_stage_steps;
  static constexpr int kOutputColumns = round_up(kValueDepth, 16);
  static constexpr bool kTakesTurns = kSettings.pingpong && kConsumers > 1;

  // Consumers take turns to issue products, so that one's softmax runs under another's.
  HF_INLINE void take_turn() const {
    if constexpr (kTakesTurns) ptx::barrier_sync(1 + index_, 256);
  }
  HF_INLINE void pass_turn() const {
    if constexpr (kTakesTurns) ptx::barrier_arrive(index_ == kConsumers - 1 ? 1 : 2 + index_, 256);
  }

  [[nodiscard]] HF_INLINE Row row(int r) const {
    const int place = static_cast<int>(threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4) + 8 * r;
    const int token = place / kSettings.pack;
    // Rows that whole tokens leave over count as past the item's end.
    return {token < kLayout.tokens ? index_ * kLayout.tokens + token : kTiling.tokens,
            place % kSettings.pack};
  }

  /// This lane's address for 16 columns of its warp's rows, as stmatrix takes it.
  [[nodiscard]] HF_INLINE u32 matrix_row(u32 buffer, int step) const {
    const u32 place = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16;
    return q_address(buffer, index_) + kQTile.offset(place, 2 * step + threadIdx.x / 16 % 2);
  }

  [[nodiscard]] HF_INLINE QPart& q_part(u32 buffer) const { return control().q[buffer][index_]; }
  [[nodiscard]] HF_INLINE const Item& item() const { return item_at(count_ - 1); }

  HF_INLINE void begin_item() {
    if (count_++ > 0) q_.advance();
    walk_.start(p_, item());
    common_ = {Mask::kBoundsBelow ? ptx::uniform(item().common.begin) : 0, ptx::uniform(item().common.end)};
  }

  HF_INLINE void await_q_stage(int stage) { q_part(q_.stage()).full[stage].wait(q_.phase()); }

  HF_INLINE void await_q() {
#pragma unroll
    for (int stage = 0; stage < kSettings.num_qk_stages; ++stage) await_q_stage(stage);
  }

  HF_INLINE static void await_stage(Stages& stages, const ptx::Ring<kSettings.stages>& ring) {
    stages.full[ring.stage()].wait(ring.phase());
    if constexpr (kSettings.box == 0) ptx::fence_async_proxy();
  }

  HF_INLINE static void release_stage(Stages& stages, ptx::Ring<kSettings.stages>& ring) {
    stages.empty[ring.stage()].arrive_as_warp();
    ring.advance();
  }

  HF_INLINE void await_keys() { await_stage(control().k, k_); }

  /// While Q is arriving, each part of its depth is used as soon as it lands.
  HF_INLINE void issue_scores(bool q_arriving) {
    issue_depth_from<0>(q_arriving);
    ptx::wgmma_commit();
  }

  template <int kFirst>
  HF_INLINE void issue_depth_from(bool q_arriving) {
    if (q_arriving) await_q_stage(kFirst / kStepsPerQkStage);
    if (q_arriving || kFirst == 0) ptx::wgmma_fence();
    // Otherwise a lone Q buffer's descriptors are all computed ahead, and overflow the uniform registers.
    u32 q_start[1]{q_address(q_.stage(), index_)};
    ptx::pin(q_start);
    const auto q = [&](int step) { return kQTile.k_major(q_start[0], kFirst + step); };
    const auto k = [&](int step) { return kKvTile.k_major(k_address(k_.stage()), kFirst + step); };
    using Products = ptx::WgmmaRun<kSettings.bn, least(kStepsPerQkStage, kDepthSteps - kFirst)>;
    Products::from_shared(scores_, q, k, kFirst > 0);
    if constexpr (kFirst + kStepsPerQkStage < kDepthSteps)
      issue_depth_from<kFirst + kStepsPerQkStage>(q_arriving);
  }

  HF_INLINE void open_item() {
    begin_item();
    await_keys();
    take_turn();
    issue_scores(/*q_arriving=*/true);
    pass_turn();
    ptx::wgmma_wait<0>();
  }

  /// Masks a finished tile of scores. False if it was the item's last.
  HF_INLINE bool take_scores() {
    ptx::pin(scores_);
    release_stage(control().k, k_);
    const KeyTile tile = walk_.tile();
    const bool more = walk_.advance(p_, item());
    if constexpr (kSettings.direct_store) q_part(q_.stage()).done.arrive_as_warp(!more);
    mask_scores(scores_, p_, item(), common_, tile, {row(0), row(1)});
    return more;
  }

  HF_INLINE void issue_values(bool first) {
    ptx::pin(output_);
    ptx::pin(weights_);
    ptx::wgmma_fence();
    const auto v = [&](int step) { return kKvTile.mn_major(v_address(v_.stage()), step); };
    ptx::WgmmaRun<kOutputColumns, kSettings.bn / 16>::from_registers<true>(output_, weights_, v, !first);
    ptx::wgmma_commit();
  }

  HF_INLINE void await_values() {
    ptx::wgmma_wait<0>();
    ptx::pin(output_);
    release_stage(control().v, v_);
  }

  HF_INLINE void store_item(const Item& finished) {
    if constexpr (kSettings.split) {
      if (ptx::uniform(finished.parts) > 1 && !join_parts(params_, finished, softmax_, output_)) return;
      finish_rows(p_, finished, softmax_, {row(0), row(1)}, factor_);
    }
    if constexpr (kSettings.direct_store) {
#pragma unroll
      for (int r = 0; r < 2; ++r) store_row<Output>(p_, finished, output_, r, row(r), factor_[r]);
    } else {
      stage_output<Output>();
    }
  }

  /// Puts the output where the item's Q was, for the producer to store by TMA.
  template <class T>
  HF_INLINE void stage_output() {
#pragma unroll
    for (int step = 0; step < kOutputColumns / 16; ++step) {
      u32 packed[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = output_ + 8 * step + 2 * i;
        packed[i] = pack<T>(pair[0] * factor_[i % 2], pair[1] * factor_[i % 2]);
      }
      ptx::store_matrices(matrix_row(staged_.stage(), step), packed);
    }
    __syncwarp();
    q_part(staged_.stage()).done.arrive_as_warp();
    staged_.advance();
  }

  const Params& params_;
  const AttentionParams& p_;
  const int index_;
  /// Items begun.
  u32 count_ = 0;
  ptx::Ring<kSettings.q_buffers> q_;
  ptx::Ring<kSettings.q_buffers> staged_;
  ptx::Ring<kSettings.stages> k_;
  ptx::Ring<kSettings.stages> v_;
  Walk walk_;
  Range common_;
  Softmax<Element, kSettings.bn / 2> softmax_;
  float factor_[2];
  // Left uninitialised, the accumulators make NVRTC 12.8 and older serialise wgmma.
  float scores_[kSettings.bn / 2]{};
  u32 weights_[kSettings.bn / 4];
  float output_[kOutputColumns / 2]{};
};

}  // namespace hotforge::attention::fa3
