// The FA3 family's launch.
#include <algorithm>
#include <cmath>
#include <optional>

#include "driver/tensor_map.h"
#include "framework/views.h"
#include "ops/attention/fa3.h"
#include "ops/attention/q_tma.h"

namespace hotforge::attention::fa3 {
namespace {

// The map that Clip describes, with boxes of `rows` rows, which end after `columns`. The output's boxes also
// span `heads` heads. Returns the view that the kernel must take its offsets from.
Strided encode_clipped(const Tensor& tensor, int columns, int rows, std::optional<int> heads, int swizzle,
                       TensorMap& map) {
  Strided view = strided(tensor);
  const std::int64_t* const shape = tensor.shape.data() + tensor.rank - 3;
  // A dimension of size 1 may come with any stride, and TMA would refuse some.
  if (shape[0] == 1) view.row = 16;
  if (shape[1] == 1) view.head = 16;
  driver::TensorMapSpec spec{.element_bytes = size_of(tensor.dtype),
                             .rank = 1,
                             .dims = {static_cast<u64>(columns)},
                             .box = {static_cast<u32>(swizzle / size_of(tensor.dtype))},
                             .swizzle = swizzle};
  spec.base = view.data;
  const auto add = [&](int size, std::int64_t stride, int box) {
    spec.dims[spec.rank] = size;
    spec.byte_strides[spec.rank - 1] = stride;
    spec.box[spec.rank++] = box;
  };
  if (heads) add(*heads, view.head, *heads);
  add(rows, view.row, rows);
  add(1 << kClipBits, 16, 1);
  add(1 << kClipBits, std::int64_t{16} << kClipBits, 1);
  driver::encode(spec, &map);
  return view;
}

class Fa3Launch {
 public:
  Fa3Launch(const Settings& settings, const Layout& layout, const Gpu& gpu, const driver::Module& module)
      : settings_(settings),
        layout_(layout),
        kernel_(module.kernel(kFa3.kernel.entry, layout.total)),
        combine_(settings.split ? module.kernel(kCombineEntry) : kernel_),
        resident_(gpu.sms * std::max(kernel_.blocks_per_sm(layout.threads()), 1)) {}

  [[nodiscard]] std::size_t workspace_bytes() const {
    if (settings_.split) return kPartialsAt + sizeof(float) * slots() * layout_.slots.floats();
    return settings_.scheduler >= Scheduler::queued ? kCounterBytes : 0;
  }

  void operator()(const Call& call, Stream stream, std::byte* workspace) const {
    Params params{};
    fill_params(call, params.attention);
    Schedule& schedule = params.schedule =
        schedule_for(call.variant, layout_.tiling, params.attention, call.sizes);
    schedule.counters = reinterpret_cast<u32*>(workspace);
    if (settings_.split) {
      schedule.parts = !balanced()           ? parts_of(call, schedule.work_tiles)
                       : needs_no_cuts(call) ? 1
                                             : call.sizes.partitions;
      schedule.slots = slots();
      schedule.saturating = saturating(call.variant);
      params.cut_work = reinterpret_cast<Work*>(workspace + kCounterBytes);
      params.partials = reinterpret_cast<float*>(workspace + kPartialsAt);
    }
    encode_maps(call.args, call.variant, params);
    const u32 parts = balanced() && settings_.split ? kMaxParts : schedule.parts;
    const u64 tiles = u64{schedule.work_tiles} * parts * slices_of(call.variant.value_depth);
    const u32 blocks = settings_.scheduler == Scheduler::transient ? tiles : std::min<u64>(tiles, resident_);
    kernel_.launch(
        {.blocks = {blocks, 1, 1}, .threads = static_cast<u32>(layout_.threads()), .programmatic = true},
        stream, &params);
    if (settings_.split && schedule.parts != 1)
      combine_.launch({.blocks = {slots(), 1, 1}, .threads = 32 * kMergingWarps, .programmatic = true},
                      stream, &params);
  }

 private:
  static constexpr std::size_t kPartialsAt = kCounterBytes + kMaxSlots * sizeof(Work);

  // The parts that the workspace has room for.
  [[nodiscard]] u32 slots() const { return std::min((balanced() ? 4 : 2) * resident_, kMaxSlots); }
  [[nodiscard]] bool balanced() const { return settings_.scheduler == Scheduler::balanced; }

  // Memory gives about 13 bytes a clock for each SM. A lone consumer leaves the tensor cores idle for a
  // third, and each key tile has a cost of its own.
  [[nodiscard]] float saturating(const Variant& v) const {
    const double clocks =
        1.1 * std::max(settings_.bm, 96) * (v.depth + v.slice_depth()) / 2048 + 300.0 / settings_.bn;
    return static_cast<float>(13 * clocks * resident_ / v.key_bytes());
  }

  // Whatever the lengths are. That saves the second launch.
  [[nodiscard]] bool needs_no_cuts(const Call& call) const {
    const Sizes& sizes = call.sizes;
    const AttentionArgs& args = call.args;
    if (sizes.partitions != 0 || args.q_lengths) return false;
    const auto total = static_cast<double>(sizes.total_queries);
    const double waves = total * call.variant.heads / settings_.bm / resident_;
    const double waves_each = waves / static_cast<double>(sizes.batch);
    // Each sequence alone fills the GPU, and the last wave is nearly full.
    if (sizes.total_queries == sizes.batch * sizes.queries && waves_each >= 0.9 &&
        std::ceil(waves) < 1.1 * waves)
      return true;
    // Or the queries' own keys make a block's share longer than any work tile.
    const bool causal =
        reach_of(args.mask).right == 0 && sizes.span == 0 && !args.top_left && !args.new_key_offsets;
    return causal && waves_each * total / 2 >= static_cast<double>(sizes.keys);
  }

  [[nodiscard]] u32 parts_of(const Call& call, u32 work_tiles) const {
    const Sizes& sizes = call.sizes;
    const u32 room = std::clamp(slots() / work_tiles, 1U, u32{kMaxParts});
    if (sizes.partitions != 0) return std::min<u32>(sizes.partitions, room);
    // Ragged schedules hold indices with no work, so the busy ones are counted from the sizes.
    const std::int64_t busy =
        std::max(ceil_div<std::int64_t>(sizes.total_queries, layout_.tiling.tokens), sizes.batch) *
        (call.variant.heads / settings_.pack);
    const std::int64_t tiles = ceil_div<std::int64_t>(sizes.keys, settings_.bn);
    // In the time of a key tile: a part costs a few more to write, and the merge a little for each part.
    const auto cost = [&](std::int64_t parts) {
      return ceil_div<std::int64_t>(busy * parts, resident_) *
                 (ceil_div(tiles, parts) + (parts > 1 ? 3 : 1)) +
             parts / 8;
    };
    u32 best = 1;
    for (u32 parts = 2; parts <= room; ++parts) best = cost(parts) < cost(best) ? parts : best;
    return best;
  }

  void encode_maps(const AttentionArgs& args, const Variant& v, Params& params) const {
    Tensor q = args.q;
    if (q.rank == 3) {
      // The kernel always gives a sequence coordinate.
      q = Tensor(q.data, q.dtype, {1, q.shape[0], q.shape[1], q.shape[2]},
                 {0, q.strides[0], q.strides[1], 1});
    }
    const QTmaOptions options{.bm = 64,
                              .group = settings_.pack,
                              .swizzle = settings_.swizzle,
                              .fuse_gqa = true,
                              .num_qk_stages = settings_.num_qk_stages};
    encode_q(q, q_layout(q, options), &params.q);
    if (layout_.box != 0) {
      // With no keys every copy is clipped away, but still needs a valid map.
      const bool no_keys = elements(args.k) == 0;
      params.attention.k =
          encode_clipped(no_keys ? q : args.k, v.depth, layout_.box, {}, settings_.swizzle, params.k);
      params.attention.v =
          encode_clipped(no_keys ? q : args.v, v.slice_depth(), layout_.box, {}, settings_.swizzle, params.v);
    }
    if (settings_.store == Store::tma)
      params.attention.out = encode_clipped(args.out, v.value_depth, layout_.tokens, settings_.pack,
                                            settings_.swizzle, params.out);
  }

  Settings settings_;
  Layout layout_;
  driver::Kernel kernel_;
  driver::Kernel combine_;
  u32 resident_;
};

}  // namespace

Launch<Call> load(const AttentionProblem& problem, const Gpu& gpu, const Config& config,
                  const driver::Module& module) {
  const Settings settings = settings_of(config);
  const Fa3Launch launch(settings, layout_of(problem, settings), gpu, module);
  return {launch, launch.workspace_bytes()};
}

}  // namespace hotforge::attention::fa3
