#include "ops/fp8_index/tensor_core.h"

#include <fmt/core.h>

#include <algorithm>

#include "ops/fp8_index/selection.h"

namespace hotforge::indexer {
namespace {

// A dimension of size 1 may come with any stride, and TMA would refuse some.
u64 usable(int size, i64 stride) { return size > 1 ? stride : 16; }

// clang-format off
const Setting kSettings[] = {
    {"bq",        &Settings::bq,        {1, kMaxWorkTokens}, "4"},
    {"bn",        &Settings::bn,        "64 128 256 512",    "256"},
    {"stages",    &Settings::stages,    {2, kMaxStages},     "4"},
    {"consumers", &Settings::consumers, {1, kMaxConsumers},  "2"},
    {"tokens",    &Settings::tokens,    "1 2 4",             "2"},
};
// clang-format on

std::string obstacle(const IndexProblem& problem) {
  const Variant& v = problem.variant;
  if (v.dtype != DType::e4m3) return fmt::format("q is {}, not e4m3", to_string(v.dtype));
  if (v.depth != 32 && v.depth != 64 && v.depth != 128)
    return fmt::format("depth {} is not 32, 64 or 128", v.depth);
  if (v.heads % 4 != 0 || v.heads > 128)
    return fmt::format("{} heads is not a multiple of 4 up to 128", v.heads);
  if (v.page % 16 != 0) return fmt::format("a page of {} keys is not a multiple of 16", v.page);
  if (v.unaligned) return "the addresses and strides of q and k are not all multiples of 16 bytes";
  return {};
}

std::string flaw(const IndexProblem& problem, const Gpu& gpu, const Config& config) {
  const Layout l = layout_of(problem.variant, config);
  if (l.bq % l.tokens != 0 || l.consumers % l.query_groups() != 0) {
    return fmt::format("bq is {}; use tokens, which is {}, times a divisor of consumers, which is {}", l.bq,
                       l.tokens, l.consumers);
  }
  if (l.bn % (l.step() * l.key_groups()) != 0) {
    return fmt::format("bn is {}; use a multiple of {}, a step for each consumer with the same tokens", l.bn,
                       l.step() * l.key_groups());
  }
  if (l.columns() > 256)
    return fmt::format("{} tokens make {} columns; the most is 256", l.tokens, l.columns());
  if (std::string reason = register_flaw(l.needed_registers(), l.consumer_registers()); !reason.empty())
    return reason;
  if (l.tcgen05 && l.accumulator_at(l.consumers, 0) > kTensorMemoryColumns) {
    return fmt::format("it needs {} columns of tensor memory, and there are {}",
                       l.accumulator_at(l.consumers, 0), kTensorMemoryColumns);
  }
  return shared_memory_flaw(gpu, l.shared_bytes());
}

template <bool kBlackwell>
std::vector<Config> candidates(const IndexProblem& problem, const Gpu& gpu, const Config& pins) {
  const Variant& v = problem.variant;
  const auto pinned = [&](std::string_view name, int fallback) {
    return pinned_or(pins, name, 1024, fallback);
  };
  const int queries = pinned("bq", static_cast<int>(std::max<std::int64_t>(problem.sizes.queries, 1)));
  const int fitting = v.heads <= 32 ? 4 : v.heads <= 64 ? 2 : 1;
  const int tokens = pinned("tokens", std::min(fitting, queries & -queries));

  std::vector<Config> configs;
  const auto add = [&](int consumers, int bn, int key_bytes) {
    Layout l{{}, kBlackwell, v.heads, v.depth, v.page};
    l.tokens = tokens;
    l.consumers = pinned("consumers", consumers);
    l.bq = pinned("bq", std::clamp(queries, tokens, tokens * l.consumers));
    if (l.query_groups() == 3) l.consumers = pinned("consumers", 3);
    l.bn = pinned("bn", std::max(bn, l.step() * (l.consumers * tokens / l.bq)));
    l.stages = std::clamp(key_bytes / (l.bn * v.depth), 2, kMaxStages);
    while (l.stages > 2 && l.shared_bytes() > gpu.shared_bytes) --l.stages;
    configs.emplace_back(fmt::format("bq={} bn={} stages={} consumers={} tokens={}", l.bq, l.bn, l.stages,
                                     l.consumers, l.tokens));
  };
  if (kBlackwell) {
    add(2, 256, 128 << 10);
    add(2, 128, 128 << 10);
  } else {
    // Decoding waits for memory. Small tiles end sooner after the last keys land, and a small block leaves
    // room for the next launch's.
    if (queries <= tokens) add(2, 128, 80 << 10);
    add(4, 256, 128 << 10);
    if (queries > tokens) add(queries > 2 * tokens ? 3 : 2, 256, 128 << 10);
    // The others may lack the shared memory or the registers for these pins.
    if (pins.find("stages") || pins.find("tokens") || pins.find("bn")) add(2, 128, 80 << 10);
  }
  return configs;
}

void write_wgmma(const IndexProblem& problem, const Gpu& gpu, const Config& config, SourceWriter& writer) {
  writer.wgmma({{DType::e4m3, layout_of(problem.variant, config).columns()}});
  write_selection(problem, gpu, config, writer);
}

Launch<Call> load(const IndexProblem& problem, const Gpu& gpu, const Config& config,
                  const driver::Module& module) {
  const Layout layout = layout_of(problem.variant, config);
  const driver::Kernel kernel =
      module.kernel((layout.tcgen05 ? kTcgen05 : kWgmma).kernel.entry, layout.shared_bytes());
  const driver::Grid grid{.blocks = {static_cast<unsigned>(gpu.sms), 1, 1},
                          .threads = static_cast<unsigned>(layout.threads()),
                          .programmatic = true};
  const auto score = [=](const Call& call, Stream stream, std::byte* /*workspace*/) {
    TensorCoreParams params{.index = call.params};
    driver::encode(query_map(layout, call.params), &params.q);
    if (call.params.capacity != 0) driver::encode(key_map(layout, call.params), &params.k);
    kernel.launch(grid, stream, &params);
  };
  return with_selection(problem, gpu, module, {score});
}

}  // namespace

Layout layout_of(const Variant& v, const Config& config) {
  return {read_settings<Settings>(kSettings, config), config.word("family") == kTcgen05.name, v.heads,
          v.depth, v.page};
}

driver::TensorMapSpec query_map(const Layout& layout, const IndexParams& p) {
  const int run = layout.run();
  const int runs = layout.padded_heads() / run;
  return {.base = p.q,
          .element_bytes = 1,
          .rank = 4,
          .dims = {u64(p.depth), u64(std::min(run, p.heads)), u64(p.tokens), u64(runs)},
          .byte_strides = {u64(p.q_head), usable(p.tokens, p.q_token), usable(runs, run * p.q_head)},
          .box = {u32(p.depth), u32(run), u32(layout.tokens), u32(runs)},
          .swizzle = p.depth};
}

driver::TensorMapSpec key_map(const Layout& layout, const IndexParams& p) {
  return {.base = p.k,
          .element_bytes = 1,
          .rank = 3,
          .dims = {u64(p.depth), u64(p.page), u64(p.pages)},
          .byte_strides = {usable(p.page, p.k_row), usable(p.pages, p.k_page)},
          .box = {u32(p.depth), u32(layout.box()), 1},
          .swizzle = p.depth,
          .l2_promotion = 256};
}

const IndexFamily kWgmma{
    .name = "wgmma",
    .kernel = {"templates/fp8_index/sm90/kernel.cuh", "hotforge::indexer::wgmma", "fp8_index_wgmma"},
    .settings = kSettings,
    .architectures = {.feature = "wgmma", .least = 90, .and_later = false},
    .obstacle = obstacle,
    .candidates = candidates<false>,
    .flaw = flaw,
    .source = write_wgmma,
    .load = load,
};

const IndexFamily kTcgen05{
    .name = "tcgen05",
    .kernel = {"templates/fp8_index/sm100/kernel.cuh", "hotforge::indexer::tcgen05", "fp8_index_tcgen05"},
    .settings = kSettings,
    .architectures = {.feature = "tcgen05", .least = 100, .and_later = false},
    .role = Role::unproven,
    .obstacle = obstacle,
    .candidates = candidates<true>,
    .flaw = flaw,
    .source = write_selection,
    .load = load,
};

}  // namespace hotforge::indexer
