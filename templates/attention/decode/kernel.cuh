// Split-K attention for few query rows (SM80 and later), in one launch whose grid does not depend on lengths.
//
// Each warp streams tiles of its own through its own ring, and meets the others only at a segment's end.
#pragma once

#include "templates/attention/decode/agenda.cuh"
#include "templates/attention/decode/combine.cuh"
#include "templates/attention/padding.cuh"

namespace hotforge::attention::decode {

/// Brings the parameters into the constant cache while the previous kernel still runs.
HF_INLINE void touch(const Params& p, const Worker& worker) {
  u32 mixed = worker.team + worker.column + p.most_queries;
#pragma unroll
  for (u32 i = 0; i < sizeof(Params) / 4; i += 16) mixed ^= reinterpret_cast<const u32*>(&p)[i];
  if (ptx::lane() == 0) *static_cast<volatile u32*>(&notes_of(worker.warp).ticket) = mixed;
}

HF_INLINE void run_segment(const Params& p, const Worker& worker, const Agenda& agenda,
                           const Segment& segment, Ring& ring, Inbox& inbox) {
  ring.refill_all();
  Combiner combiner(p, worker, agenda.meeting(segment), segment);
  ring.wait();
  Rows rows(ring.stage(), segment);
  int step = segment.first;
  do {
    const int end = kSettings.fixed_cuts ? least(step + segment.stretch.grain, segment.end) : segment.end;
    rows.reset();
#pragma unroll 1
    do {
      ring.refill();
      ring.wait();
      if (ring.visible() == Visible::none) continue;
      rows.attend(p.attention, segment, ring.stage(),
                  {first_key_of(segment.item, worker.rank, step), ring.visible() == Visible::some});
    } while (++step < end);
    combiner.hand_over(rows, ring.offset(), step == segment.end, inbox);
  } while (kSettings.fixed_cuts && step < segment.end);
  combiner.finish();
}

extern "C" __global__ void __launch_bounds__(32 * kSettings.warps, 1)
    attention_decode(const __grid_constant__ Params p) {
  const Worker worker(p);
  Inbox inbox;
  touch(p, worker);
  Agenda agenda(p, worker);
#pragma unroll 1
  for (; !agenda.done(); agenda.take_back()) {
    u32 pending = agenda.next();
    Ring ring(p.attention, worker, pending);
    agenda.put_away();
#pragma unroll 1
    for (; pending != 0; pending &= pending - 1) {
      run_segment(p, worker, agenda, notes_of(worker.warp).segments[__ffs(pending) - 1], ring, inbox);
    }
  }
  if (p.attention.fill_out || p.attention.fill_lse) {
    // Hidden from the compiler, or it would keep the values that both need in registers all this while.
    const AttentionParams* hidden = &p.attention;
    asm volatile("" : "+l"(hidden));
    fill_padding(*hidden);
  }
}

}  // namespace hotforge::attention::decode
