// The FA3 family: its source and its launch.
#include <fmt/core.h>

#include <algorithm>
#include <optional>

#include "base/tensor.h"
#include "driver/tensor_map.h"
#include "templates/attention/fa3/config.h"
#include "templates/attention/q_tma.h"
#include "templates/attention/tiling.h"

namespace hotforge::attention::fa3 {
namespace {

// One warp merges a row's parts in turn.
constexpr u32 kMaxParts = 32;

// The map that Clip describes, with boxes of `rows` rows. The output's boxes also span `heads` heads.
// Returns the view that the kernel must take its offsets from.
Strided encode_clipped(const Tensor& tensor, int rows, std::optional<int> heads, int swizzle,
                       TensorMap& map) {
  Strided view = strided(tensor);
  const std::int64_t* const shape = tensor.shape.data() + tensor.rank - 3;
  // A dimension of size 1 may come with any stride, and TMA would refuse some.
  if (shape[0] == 1) view.row = 16;
  if (shape[1] == 1) view.head = 16;
  driver::TensorMapSpec spec{.rank = 1,
                             .dims = {static_cast<u64>(shape[2])},
                             .box = {static_cast<u32>(swizzle / 2)},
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

class Fa3Launcher final : public AttentionLauncher {
 public:
  Fa3Launcher(const Variant& variant, const Settings& settings, const Gpu& gpu, const driver::Module& module)
      : variant_(variant),
        settings_(settings),
        layout_(layout_of(variant, settings)),
        kernel_(module.kernel("attention_fa3", layout_.total)),
        resident_(gpu.sms * std::max(kernel_.blocks_per_sm(layout_.threads()), 1)) {}

  [[nodiscard]] std::size_t workspace_bytes() const override {
    if (settings_.split)
      return kCounterBytes + sizeof(float) * slots() * 4 * layout_.consumers * layout_.part_floats;
    return settings_.scheduler == Scheduler::queued ? kCounterBytes : 0;
  }

  void launch(const AttentionArgs& args, Stream stream, std::byte* workspace) const override {
    const Call call = check_call(args, variant_);
    if (call.empty()) return;
    Params params{};
    fill_params(args, call, params.attention);
    params.schedule = schedule_for(variant_, layout_.tiling, params.attention, call.sizes);
    params.short_items =
        is_mixed(call.sizes) ? params.attention.batch * (variant_.heads / settings_.pack) : 0;
    params.parts = settings_.split ? parts_of(args, call.sizes, params.schedule.items) : 1;
    params.counters = reinterpret_cast<u32*>(workspace);
    if (settings_.split) params.partials = reinterpret_cast<float*>(workspace + kCounterBytes);
    encode_maps(args, params);
    const u32 items = params.schedule.items * params.parts;
    const u32 blocks = settings_.scheduler == Scheduler::transient ? items : std::min(items, resident_);
    kernel_.launch(
        {.blocks = {blocks, 1, 1}, .threads = static_cast<u32>(layout_.threads()), .programmatic = true},
        stream, &params);
  }

 private:
  // The parts that the workspace has room for.
  [[nodiscard]] u32 slots() const { return 2 * resident_; }

  // Whether most sequences are far shorter than the longest.
  [[nodiscard]] static bool is_mixed(const Sizes& sizes) {
    return 2 * sizes.total_queries < sizes.batch * sizes.queries;
  }

  [[nodiscard]] u32 parts_of(const AttentionArgs& args, const Sizes& sizes, u32 items) const {
    const u32 room = std::clamp(slots() / items, 1U, kMaxParts);
    if (args.partitions != 0) return std::min<u32>(args.partitions, room);
    // Ragged schedules hold indices with no work, so the busy ones are counted from the sizes.
    const std::int64_t busy =
        std::max(ceil_div<std::int64_t>(sizes.total_queries, layout_.tiling.tokens), sizes.batch) *
        (variant_.heads / settings_.pack);
    const std::int64_t tiles = ceil_div<std::int64_t>(sizes.keys, settings_.bn);
    // In the time of a key tile: a part costs a few more to write, and the merge one for each part.
    const auto cost = [&](std::int64_t parts) {
      return ceil_div<std::int64_t>(busy * parts, resident_) *
                 (ceil_div(tiles, parts) + (parts > 1 ? 3 : 1)) +
             parts;
    };
    u32 best = 1;
    for (u32 parts = 2; parts <= room; ++parts) best = cost(parts) < cost(best) ? parts : best;
    return best;
  }

  void encode_maps(const AttentionArgs& args, Params& params) const {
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
    if (settings_.box != 0) {
      // With no keys every copy is clipped away, but still needs a valid map.
      const bool no_keys = elements(args.k) == 0;
      params.attention.k =
          encode_clipped(no_keys ? q : args.k, settings_.box, {}, settings_.swizzle, params.k);
      params.attention.v =
          encode_clipped(no_keys ? q : args.v, settings_.box, {}, settings_.swizzle, params.v);
    }
    if (!settings_.direct_store)
      params.attention.out =
          encode_clipped(args.out, layout_.tokens, settings_.pack, settings_.swizzle, params.out);
  }

  Variant variant_;
  Settings settings_;
  Layout layout_;
  driver::Kernel kernel_;
  u32 resident_;
};

std::string obstacle(const AttentionProblem& problem, const Gpu& gpu) {
  if (gpu.arch != 90) return fmt::format("wgmma exists only on SM90, and this GPU is SM{}", gpu.arch);
  if (problem.compiled().e4m3_kv) return "k and v are e4m3";
  return tensor_core_obstacle(problem.compiled());
}

jit::Source source(const AttentionProblem& problem, const Gpu& /*gpu*/, const Config& config) {
  const Variant& v = problem.compiled();
  const Settings s = settings_of(problem, config);
  const int steps = layout_of(v, s).qk_stage_steps;
  const int last_steps = (ceil_div(v.depth, 16) - 1) % steps + 1;
  return write_variant("attention_fa3", problem)
      .include("templates/attention/fa3/layout.cuh")
      .flag("kPromptsOnly", v.prompts_only)
      .wgmma(v.dtype, {{s.bn, steps}, {s.bn, last_steps}, {round_up(v.value_depth, 16), s.bn / 16}})
      .declare(fmt::format(
          "constexpr fa3::Settings kSettings{{\n"
          "    .bm = {}, .bn = {}, .stages = {}, .swizzle = {}, .pack = {}, .q_buffers = {}, "
          ".num_qk_stages = {},\n"
          "    .scheduler = fa3::Scheduler::{}, .chain = {}, .pingpong = {},\n"
          "    .direct_store = {}, .split = {}, .box = {}, .overlap = {}}};",
          s.bm, s.bn, s.stages, s.swizzle, s.pack, s.q_buffers, s.num_qk_stages, config.word("scheduler"),
          s.chain, s.pingpong, s.direct_store, s.split, s.box, s.overlap))
      .finish("templates/attention/fa3/kernel.cuh");
}

std::unique_ptr<Launcher> launcher(const AttentionProblem& problem, const Gpu& gpu, const Config& config,
                                   const driver::Module& module) {
  return std::make_unique<Fa3Launcher>(problem.compiled(), settings_of(problem, config), gpu, module);
}

}  // namespace
}  // namespace hotforge::attention::fa3

namespace hotforge::attention {

const AttentionFamily kFa3Family{"fa3",     fa3::obstacle, fa3::candidates,
                                 fa3::flaw, fa3::source,   fa3::launcher};

}  // namespace hotforge::attention
