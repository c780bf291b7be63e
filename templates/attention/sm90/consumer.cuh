// A consumer warpgroup: both products and the softmax, for 64 rows of each work tile.
#pragma once

#include "templates/attention/common/store.cuh"
#include "templates/attention/sm90/pipeline.cuh"
#include "templates/common/merge_parts.cuh"
#include "templates/ptx/wgmma.cuh"

namespace hotforge::attention::fa3 {

/// The type of the weights and values in P V. e4m3 widens to fp16 in one instruction.
template <class T>
using Weight = Select<kE4m3<T>, Half, typename T::Element>;

template <class T, class Loader, class Softmax>
class Consumer {
 public:
  HF_INLINE Consumer(const Params& p, int index) : params_(p), p_(p.attention), index_(index) {}

  /// A step issues one tile's Q K^T and the previous tile's P V together, and computes the first one's
  /// softmax while the second runs. With `chain` the previous tile may belong to the previous work tile, so
  /// the tensor cores never drain between work tiles.
  HF_INLINE void run() {
    if (index_ == Pipe::kConsumers - 1) pass_turn();
#pragma unroll 1
    while (Pipe::await_work(count_)) {
      if (has_no_rows()) {
        pass_over_work();
        continue;
      }
      open_work();
      run_chain();
      if constexpr (T::kSettings.chain && !kSkips) return;
    }
  }

 private:
  HF_INLINE void run_chain() {
#pragma unroll 1
    for (bool chained = true; chained;) {
      bool more = take_scores();
      start_softmax();
      // Whether the weights are a work tile's first, so that their product overwrites the output.
      bool first = true;

#pragma unroll 1
      for (; more; first = false) {
        await_stage(Pipe::control().k, k_);
        take_turn();
        issue_scores(/*q_arriving=*/false);
        await_stage(Pipe::control().v, v_);
        issue_values(first);
        pass_turn();
        ptx::wgmma_wait<1>();
        more = take_scores();
        softmax_.add(scores_, weights_, output_, scale_log2(), [&](bool again, float ahead) {
          if constexpr (T::kSettings.early_exponentials > 0) ptx::finish_before_wait(ahead);
          ptx::wgmma_wait<0>();
          ptx::pin(output_);
          Pipe::control().v.empty[v_.stage()].arrive_as_warp(!again);
        });
        v_.advance();
      }

      const Work& finished = work();
      if (!is_cut(finished)) finish(finished);
      await_stage(Pipe::control().v, v_);
      chained = T::kSettings.chain && Pipe::await_work(count_) && !has_no_rows();
      if (chained) {
        begin_work();
#pragma unroll
        for (int stage = 0; stage < T::kSettings.num_qk_stages; ++stage) await_q(stage);
        await_stage(Pipe::control().k, k_);
        take_turn();
      }
      // Each copy of a product adds 6% to the compile time, so both branches share this one. They need a wait
      // each, as ptxas serialises products that are in flight where branches join.
      issue_values(first);
      if (chained) {
        issue_scores(/*q_arriving=*/false);
        pass_turn();
        await_values();
      } else {
        await_values();
      }
      store_work(finished);
    }
  }

  using Pipe = Pipeline<T>;
  using KvRing = typename Pipe::KvRing;
  static constexpr SwizzledTile kQTile = kLayout<T>.q_tile;
  static constexpr SwizzledTile kKvTile = kLayout<T>.kv_tile;
  static constexpr bool kDirectStore = T::kSettings.store == Store::direct;
  static constexpr int kDepthSteps = kLayout<T>.qk_steps;
  static constexpr int kStepsPerQkStage = kLayout<T>.qk_stage_steps;
  static constexpr int kOutputColumns = round_up(T::kValueDepth, 16);
  static constexpr bool kTakesTurns = T::kSettings.pingpong && Pipe::kConsumers > 1;
  static constexpr bool kSkips = T::kSettings.scheduler == Scheduler::balanced && Pipe::kConsumers > 1;

  // Ping-pong: consumers take turns to issue products, so that one's softmax runs under another's.
  HF_INLINE void take_turn() const {
    if constexpr (kTakesTurns) ptx::barrier_sync(1 + index_, 256);
  }
  HF_INLINE void pass_turn() const {
    if constexpr (kTakesTurns) ptx::barrier_arrive(index_ == Pipe::kConsumers - 1 ? 1 : 2 + index_, 256);
  }

  HF_INLINE static int place(int r) {
    return static_cast<int>(threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4) + 8 * r;
  }
  HF_INLINE Row row(int r) const { return row_at<T>(index_, place(r)); }

  HF_INLINE QPart& q_part(u32 buffer) const { return Pipe::control().q[buffer][index_]; }
  HF_INLINE const Work& work() const { return Pipe::work_at(count_ - 1); }

  HF_INLINE static bool is_cut(const Work& work) { return T::kSettings.split && ptx::any(work.parts > 1); }
  HF_INLINE float scale() const { return kE4m3<T> ? scale_ : late_scale<T>(p_); }
  HF_INLINE float scale_log2() const { return kE4m3<T> ? scale_ * kLog2E : late_scale_log2<T>(p_); }

  HF_INLINE void begin_work() {
    if (count_++ > 0) q_.advance();
    walk_.start(p_, work());
    common_.begin = T::Mask::kBoundsBelow ? ptx::uniform(work().common.begin) : 0;
    common_.end = ptx::uniform(work().common.end);
    if constexpr (kE4m3<T>) {
      scale_ = scale_of<T>(p_, work());
      descales_early_ = ptx::any(!descales_late<T>(work()));
    }
  }

  /// Of the next work tile, as beside a decoding sequence's few rows.
  HF_INLINE bool has_no_rows() const {
    return kSkips && ptx::any(index_ * kLayout<T>.tokens >= Pipe::work_at(count_).queries);
  }

  /// Only keeps in step with the other warps, which get the tensor cores to themselves.
  HF_INLINE void pass_over_work() {
    begin_work();
#pragma unroll
    for (int stage = 0; stage < T::kSettings.num_qk_stages; ++stage) await_q(stage);
#pragma unroll 1
    for (bool more = true; more; more = walk_.advance(p_, work())) {
      Pipe::control().k.full[k_.stage()].wait(k_.phase());
      release_stage(Pipe::control().k, k_);
      take_turn();
      pass_turn();
      Pipe::control().v.full[v_.stage()].wait(v_.phase());
      release_stage(Pipe::control().v, v_);
    }
    q_part(q_.stage()).done.arrive_as_warp();
    staged_.advance();
  }

  HF_INLINE void await_q(int stage) { q_part(q_.stage()).full[stage].wait(q_.phase()); }

  HF_INLINE static void await_stage(Stages& stages, const KvRing& ring) {
    stages.full[ring.stage()].wait(ring.phase());
    if constexpr (!Loader::kTma && !kLayout<T>.widens_k) ptx::fence_async_proxy();
  }

  HF_INLINE static void release_stage(Stages& stages, KvRing& ring) {
    stages.empty[ring.stage()].arrive_as_warp();
    ring.advance();
  }

  /// While Q is arriving, each part of its depth is used as soon as it lands.
  template <int kFirst = 0>
  HF_INLINE void issue_scores(bool q_arriving) {
    if (q_arriving) await_q(kFirst / kStepsPerQkStage);
    if (q_arriving || kFirst == 0) ptx::wgmma_fence();
    // Otherwise a lone Q buffer's descriptors are all computed ahead, and overflow the uniform registers.
    u32 q_start[1]{Pipe::q_address(q_.stage(), index_)};
    ptx::pin(q_start);
    const auto q = [&](int step) { return kQTile.k_major(q_start[0], kFirst + step); };
    const u32 k_start = Pipe::k_address(k_.stage());
    const auto k = [&](int step) { return kKvTile.k_major(k_start, kFirst + step); };
    using Products =
        ptx::WgmmaRun<typename T::QElement, T::kSettings.bn, least(kStepsPerQkStage, kDepthSteps - kFirst)>;
    Products::from_shared(scores_, q, k, kFirst > 0);
    constexpr int kNext = kFirst + kStepsPerQkStage;
    if constexpr (kNext < kDepthSteps) return issue_scores<kNext>(q_arriving);
    ptx::wgmma_commit();
  }

  HF_INLINE void open_work() {
    begin_work();
    await_stage(Pipe::control().k, k_);
    take_turn();
    issue_scores(/*q_arriving=*/true);
    pass_turn();
    ptx::wgmma_wait<0>();
  }

  /// Masks a finished tile of scores. False if it was the work tile's last.
  HF_INLINE bool take_scores() {
    ptx::pin(scores_);
    release_stage(Pipe::control().k, k_);
    const KeyTile tile = walk_.tile();
    const bool more = walk_.advance(p_, work());
    if constexpr (kDirectStore) q_part(q_.stage()).done.arrive_as_warp(!more);
    if (kE4m3<T> && descales_early_) {
      const float descale = work().score_descale;
#pragma unroll
      for (float& score : scores_) score *= descale;
    }
    mask_scores<T>(scores_, p_, work(), common_, tile, {row(0), row(1)});
    return more;
  }

  HF_INLINE void start_softmax() {
    if constexpr (requires { softmax_.start(scores_, weights_, 1.0F); }) {
      softmax_.start(scores_, weights_, scale_log2());
    } else {
      softmax_.reset();
      softmax_.add(scores_, weights_, output_, scale_log2(), NoWait{});
    }
  }

  HF_INLINE void issue_values(bool first) {
    ptx::pin(output_);
    ptx::pin(weights_);
    ptx::wgmma_fence();
    constexpr int kLeft = kLayout<T>.value_columns;
    issue_columns<0, kLeft>(first);
    if constexpr (kLeft < kOutputColumns) issue_columns<kLeft, kOutputColumns - kLeft>(first);
    ptx::wgmma_commit();
  }

  template <int kFirst, int kCount>
  HF_INLINE void issue_columns(bool first) {
    const u32 start = Pipe::v_address(v_.stage()) + kKvTile.bytes(2 * kFirst);
    ptx::WgmmaRun<Weight<T>, kCount, T::kSettings.bn / 16>::template from_registers<true>(
        reinterpret_cast<float(&)[kCount / 2]>(output_[kFirst / 2]), weights_,
        [=](int step) { return kKvTile.mn_major(start, step); }, !first);
  }

  HF_INLINE void await_values() {
    ptx::wgmma_wait<0>();
    ptx::pin(output_);
    release_stage(Pipe::control().v, v_);
  }

  HF_INLINE void finish(const Work& finished) {
    finish_rows<T>(p_, finished, softmax_, {row(0), row(1)}, scale(), factor_);
    if constexpr (kE4m3<T>) {
      for (float& factor : factor_) factor *= finished.value_descale;
    }
  }

  HF_INLINE void store_work(const Work& finished) {
    if (is_cut(finished)) {
      constexpr Slots kSlots = kLayout<T>.slots;
      float* const slot = params_.partials + (finished.first_slot + finished.part) * kSlots.floats();
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        // Beside a decoding sequence's few rows, most warps have none.
        const int own = static_cast<int>(ptx::fresh_thread() / 32 % 4 * 16 + ptx::fresh_lane() / 4) + 8 * r;
        if (!ptx::any(row_at<T>(index_, own).token < finished.queries)) break;
        store_part<kSlots>(slot, 64 * index_ + own, 0, output_, r);
        store_total<kSlots>(slot, 64 * index_ + own, {softmax_.reference(r), softmax_.sum(r), 0});
      }
    } else if constexpr (!kDirectStore) {
      stage_output();
    } else if (ptx::any(row(0).token < finished.queries)) {
#pragma unroll
      for (int r = 0; r < 2; ++r) store_row<T>(p_, finished, output_, r, row(r), factor_[r]);
    }
    if constexpr (!kDirectStore) {
      __syncwarp();
      q_part(staged_.stage()).done.arrive_as_warp();
      staged_.advance();
    }
  }

  /// Puts the output where the work tile's Q was, for the producer to store by TMA.
  HF_INLINE void stage_output() {
    const u32 tile = Pipe::q_address(staged_.stage(), index_);
    const u32 place = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16;
#pragma unroll
    for (int step = 0; step < kOutputColumns / 16; ++step) {
      u32 packed[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = output_ + 8 * step + 2 * i;
        packed[i] = pack<typename T::Output>(pair[0] * factor_[i % 2], pair[1] * factor_[i % 2]);
      }
      ptx::store_matrices(tile + kQTile.offset(place, 2 * step + threadIdx.x / 16 % 2), packed);
    }
  }

  const Params& params_;
  const AttentionParams& p_;
  const int index_;
  /// Work tiles begun.
  u32 count_ = 0;
  typename Pipe::QRing q_;
  typename Pipe::QRing staged_;
  KvRing k_;
  KvRing v_;
  typename Pipe::Walk walk_;
  Range common_;
  float scale_;
  bool descales_early_;
  Softmax softmax_;
  float factor_[2];
  // Left uninitialised, the accumulators make NVRTC 12.8 and older serialise wgmma.
  float scores_[T::kSettings.bn / 2]{};
  u32 weights_[T::kSettings.bn / 4];
  float output_[kOutputColumns / 2]{};
};

}  // namespace hotforge::attention::fa3
