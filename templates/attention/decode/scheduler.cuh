// The decode kernel's tile schedulers. Every thread of the block makes one from the parameters and its
// worker, and a worker's warps agree on its segments without talking. Every lane of a warp calls:
//
//   done()              whether the work has ended
//   next()              puts up to 32 segments in the warp's storage, and returns a bit for each
//   save(), restore()   before and after those segments run
//   reduction(segment)  where the segment's partials go, if kSplits says that a work tile may have several
#pragma once

#include "templates/attention/decode/worker.cuh"

namespace hotforge::attention::decode {

/// Comes before any global memory is touched. It stands just ahead of the first loads, so that all the
/// setting up overlaps the previous kernel. A worker with no work never calls it, and touches nothing.
HF_INLINE void await_previous_kernel() {
  ptx::wait_for_previous_kernel();
  // Any sooner, and blocks of later launches could crowd onto the few SMs that are free.
  ptx::let_next_kernel_start();
}

/// What a sequence asks of each worker of a team: `rounds` work tiles of so many steps.
template <class T>
struct SequenceWork {
  WorkTile work{};
  int steps;
  u32 rounds;

  HF_INLINE SequenceWork(const Params& p, const Worker<T>& worker, int batch) {
    if (batch < p.attention.batch)
      work = make_work_tile<typename T::Mask>(p.attention, Worker<T>::kTiling,
                                              {batch, worker.kv_head() * kGroup<T>, 0});
    // Aligned tiles keep each run of keys inside one page.
    work.origin = work.keys.begin & -T::kSettings.bn;
    steps = most<int>(ceil_div<u32>(work.keys.end - work.origin, Worker<T>::kStepKeys), 1);
    const u32 rows = work.queries > 0 && work.queries <= p.most_queries ? work.queries * kGroup<T> : 0;
    const u32 round_rows = p.row_tiles * T::kSettings.bm;
    rounds = rows <= round_rows ? least(rows, 1U) : ceil_div(rows, round_rows);
  }

  HF_INLINE u64 length() const { return static_cast<u64>(steps) * rounds; }
};

/// Writes each lane's segment, if it has work in this round, into the warp's storage. Returns a bit for each.
template <class T>
HF_INLINE u32 publish(const Params& p, const Worker<T>& worker, Segment segment, u32 round, bool wanted) {
  segment.first_row = worker.first_row(round, p.row_tiles);
  wanted = wanted && segment.first_row < segment.work.queries * kGroup<T>;
  __syncwarp();
  if (wanted) {
    if constexpr (kE4m3<T>) {
      segment.k_descale = score_descale<T>(p.attention, segment.work.batch, worker.kv_head());
      segment.v_descale = p.attention.v_descale.at(segment.work.batch, worker.kv_head());
    }
    worker.storage().segments[ptx::lane()] = segment;
  }
  __syncwarp();
  return __ballot_sync(ptx::kAllLanes, wanted);
}

/// Teams take whole sequences in turn.
template <class T>
class RoundRobinScheduler {
 public:
  static constexpr bool kSplits = false;

  HF_INLINE RoundRobinScheduler(const Params& p, const Worker<T>& worker)
      : p_(p), worker_(worker), first_batch_(worker.team < p.teams ? worker.team : p.attention.batch) {}

  HF_INLINE bool done() const { return first_batch_ >= p_.attention.batch; }
  HF_INLINE static Reduction reduction(const Segment& /*segment*/) { return {.teams = 1, .slots = 1}; }
  HF_INLINE static void save() {}
  HF_INLINE static void restore() {}

  HF_INLINE u32 next() {
    await_previous_kernel();
    const SequenceWork<T> sequence(p_, worker_, first_batch_ + ptx::lane() * p_.teams);
    const u32 found = publish(p_, worker_, {.work = sequence.work, .end = sequence.steps}, round_,
                              round_ < sequence.rounds);
    if (!ptx::any(++round_ < sequence.rounds)) {
      round_ = 0;
      first_batch_ += 32 * p_.teams;
    }
    return found;
  }

 private:
  const Params& p_;
  const Worker<T>& worker_;
  int first_batch_;
  u32 round_ = 0;
};

/// Teams take equal shares of all steps.
template <class T>
class StreamKScheduler {
 public:
  static constexpr bool kSplits = true;

  HF_INLINE StreamKScheduler(const Params& p, const Worker<T>& worker) : p_(p), worker_(worker) {
    if (p.attention.batch > 32) measure_batch();
  }

  HF_INLINE bool done() const { return at_.first_batch >= p_.attention.batch; }
  HF_INLINE Reduction reduction(const Segment& segment) const {
    return worker_.storage().progress.stream_k.reduction(segment.steps, worker_.team, segment.first,
                                                         T::kBatchInvariant);
  }

  /// These keep the scheduler out of the registers while its segments run.
  HF_INLINE void save() const {
    if (ptx::lane() == 0) worker_.storage().progress = at_;
    __syncwarp();
  }
  HF_INLINE void restore() { at_ = worker_.storage().progress; }

  HF_INLINE u32 next() {
    await_previous_kernel();
    const SequenceWork<T> sequence(p_, worker_, at_.first_batch + ptx::lane());
    const u64 through = ptx::inclusive_scan(sequence.length());
    const u64 sum = __shfl_sync(ptx::kAllLanes, through, 31);
    // A small batch is all here, which saves a wait for memory.
    if (p_.attention.batch <= 32) share_out(sum);

    Segment segment{sequence.work, {at_.position + through - sequence.length(), sequence.steps, 1}};
    TileSteps& steps = segment.steps;
    u64 round = at_.pass;
    if (sequence.rounds > 1) {
      round += (most(at_.share.begin, steps.start) - steps.start) / sequence.steps;
      steps.start += round * sequence.steps;
    }
    segment.first = steps.step_at(at_.share.begin);
    segment.end = steps.step_at(at_.share.end);
    if (T::kBatchInvariant || p_.partitions != 0) {
      steps.grain = T::kBatchInvariant ? fixed_grain_of(sequence.steps, Worker<T>::kStepKeys)
                                       : grain_of(sequence.steps, p_.partitions);
      segment.first = steps.cut_after(segment.first);
      segment.end = steps.cut_after(segment.end);
    }
    const u32 found =
        publish(p_, worker_, segment, round, round < sequence.rounds && segment.first < segment.end);

    if (ptx::any(round + 1 < sequence.rounds && steps.start + sequence.steps < at_.share.end)) {
      ++at_.pass;
    } else {
      at_.pass = 0;
      at_.position += sum;
      at_.first_batch = at_.position < at_.share.end ? at_.first_batch + 32 : p_.attention.batch;
    }
    return found;
  }

 private:
  HF_INLINE void share_out(u64 length) {
    at_.stream_k = StreamK::among(p_.teams, length, p_.attention.batch, p_.step_cost);
    at_.share = at_.stream_k.share_of(worker_.team);
  }

  /// Counts the steps in 32 runs of sequences, and moves to the run where this team's share begins.
  HF_INLINE void measure_batch() {
    await_previous_kernel();
    const int run = ceil_div(p_.attention.batch, 32);
    u64 length = 0;
#pragma unroll 1
    for (int i = worker_.warp; i < run; i += T::kSettings.warps)
      length += SequenceWork<T>(p_, worker_, ptx::lane() * run + i).length();
    worker_.storage().lengths[ptx::lane()] = length;
    __syncthreads();
    length = 0;
#pragma unroll
    for (int warp = 0; warp < T::kSettings.warps; ++warp)
      length += Worker<T>::storage_of(warp).lengths[ptx::lane()];
    const u64 through = ptx::inclusive_scan(length);
    share_out(__shfl_sync(ptx::kAllLanes, through, 31));
    const int skipped = __popc(__ballot_sync(ptx::kAllLanes, through <= at_.share.begin));
    at_.first_batch = skipped * run;
    at_.position = __shfl_sync(ptx::kAllLanes, through - length, skipped % 32);
  }

  const Params& p_;
  const Worker<T>& worker_;
  Progress at_;
};

}  // namespace hotforge::attention::decode
