// Seeded random mixes of operand, mask, lengths and config, against fp64.
#include <algorithm>
#include <random>

#include "tests/attention_gpu/jobs.h"

namespace hotforge::testing {
namespace {

constexpr int kKernels = 200;
constexpr int kMixesPerKernel = 10;

class Draw {
 public:
  explicit Draw(unsigned seed) : random_(seed) {}
  int between(int least, int most) { return least + static_cast<int>(random_() % (most - least + 1)); }
  bool one_in(int count) { return between(1, count) == 1; }
  template <class T>
  T of(std::initializer_list<T> values) {
    return values.begin()[between(0, static_cast<int>(values.size()) - 1)];
  }

 private:
  std::mt19937 random_;
};

constexpr int kMaskKinds = 20;
// From here on, masks index their own data by position.
constexpr int kFirstExample = 17;

// The kind is compiled in; what is drawn here is not.
TestMask draw_mask(int kind, Draw& draw) {
  TestMask band = window(draw.of({0, 5, 77, 200}), draw.of({0, 0, 9, -1}));
  TestMask chunks = chunked(draw.of({1, 8, 50, 192}));
  switch (kind) {
    case 0: return {};
    case 1:
    case 2: return causal();
    case 3:
    case 4: return band;
    case 5: return chunks;
    case 6: return chunks & causal();
    case 7: return causal() & padded();
    case 8: return materialized(DType::boolean, draw.one_in(2));
    case 9: return materialized(DType::f32, draw.one_in(2)) & causal();
    case 10: return materialized(DType::bf16, draw.one_in(2));
    case 11: return band & alibi(draw.one_in(2));
    case 12: return band | padded();
    case 13: return (band | chunks) & causal();
    case 14: return (stripes() | band) & padded();
    case 15: return causal() | spans();
    case 16: return band | (spans() & window(40, -1));
    case kFirstExample: return packed_documents();
    case kFirstExample + 1: return prefix_lm();
    default: return speculative_tree();
  }
}

// All that is compiled in, but for the mask.
Case draw_variant(Draw& draw) {
  Case c;
  c.dtype = draw.of({DType::f16, DType::bf16});
  if (draw.one_in(6)) c.out_dtype = draw.of({DType::f16, DType::bf16, DType::f32});
  c.kv_heads = draw.between(1, 2);
  c.heads = c.kv_heads * draw.of({1, 1, 2, 3, 4, 4, 5, 7, 8});
  c.depth = draw.one_in(3) ? 8 * draw.between(1, 32) : draw.of({64, 128, 128, 256});
  if (draw.one_in(8)) c.value_depth = 8 * draw.between(1, 32);
  if (draw.one_in(12)) c.depth = draw.of({320, 448, 512, 512});
  if (draw.one_in(2)) c.operand = Operand::paged;
  c.page = draw.of({1, 2, 7, 8, 16, 16, 24, 32, 64, 128, 256, 400});
  if (draw.one_in(5)) c.softcap = 1;
  c.e4m3_kv = c.depth % 16 == 0 && c.value_depth.value_or(0) % 16 == 0 && draw.one_in(3);
  c.e4m3_q = c.e4m3_kv && c.out_dtype.value_or(c.dtype) == c.dtype && draw.one_in(2);
  c.batch_invariant = draw.one_in(12);
  return c;
}

void draw_mix(Case& c, int mask_kind, int most_queries, Draw& draw) {
  c.mask = draw_mask(mask_kind, draw);
  c.seed = draw.between(1, 1 << 30);
  if (c.operand != Operand::paged)
    c.operand = draw.of({Operand::dense, Operand::ragged, Operand::continuous});
  c.ragged_queries = draw.one_in(2);
  c.strides = draw.of({Strides::contiguous, Strides::transposed, Strides::interleaved});
  c.lse = !draw.one_in(4);
  c.sharpness = draw.of({1.0, 1.0, 5.0});
  c.garbage = draw.of<double>({NAN, NAN, HUGE_VAL});
  if (c.softcap > 0) c.softcap = draw.of({3.0F, 30.0F});
  if (draw.one_in(3)) c.scale = draw.of({0.03F, 0.15F});
  if (draw.one_in(4)) c.sinks = {2, -1, 0.5F};
  c.fp32_sinks = draw.one_in(2);
  if (c.e4m3_kv && !draw.one_in(4)) c.k_descales = {0.5F, 1.5F, 0.8F};
  if (c.e4m3_kv && draw.one_in(8)) c.k_descales = {-0.5F, 0.0F, 1.0F};
  if (c.e4m3_q && !draw.one_in(4)) c.q_descales = {1.25F, 0.5F};
  if (c.e4m3_kv && !draw.one_in(4)) c.v_descales = {0.7F};
  if (!c.batch_invariant && draw.one_in(2)) c.partitions = draw.of({1, 2, 3, 7, 32, 1000});

  const bool example = mask_kind >= kFirstExample;
  c.lengths_exclude_new = draw.one_in(4);
  c.top_left = !example && draw.one_in(6);
  const bool cross = !example && draw.one_in(6);
  // Decoding is cheap to check, so it also gets batches that need a survey, and keys that many teams share.
  const bool decoding = most_queries <= attention::kDecodeQueries;
  const bool crowded = draw.one_in(decoding ? 6 : 12);
  for (int b = crowded ? draw.between(30, 70) : draw.between(1, 4); b > 0; --b) {
    const int queries =
        draw.between(0, std::min(crowded && b > 2 ? 6 : draw.of({2, 40, 70, 280}),
                                 mask_kind == kMaskKinds - 1 ? std::min(most_queries, 64) : most_queries));
    const int keys = draw.between(0, draw.of({3, 40, crowded ? 40 : 300,
                                              crowded    ? 150
                                              : decoding ? 2500
                                                         : 600}));
    const bool covers_queries = example || (c.lengths_exclude_new && !cross) || draw.one_in(2);
    c.queries.push_back(queries);
    c.keys.push_back(covers_queries ? keys + queries : keys);
    if (cross) c.new_keys.push_back(draw.between(0, c.keys.back()));
  }
  // A mask tensor has no column to spare for an empty batch.
  c.keys[0] = std::max(c.keys[0], 1);
}

Config draw_change(std::string_view family, Draw& draw) {
  if (family == "fa3") {
    return Config(draw.of({"bm=64",
                           "bm=128",
                           "bm=192",
                           "bn=32",
                           "bn=64",
                           "bn=80",
                           "bn=144",
                           "stages=1",
                           "stages=3",
                           "swizzle=32",
                           "swizzle=64",
                           "pack=1",
                           "q_buffers=1",
                           "q_buffers=3",
                           "num_qk_stages=2",
                           "scheduler=transient",
                           "scheduler=tiled",
                           "scheduler=queued",
                           "chain=0",
                           "chain=1",
                           "pingpong=0",
                           "overlap=8",
                           "split=1",
                           "scheduler=balanced",
                           "scheduler=balanced split=1",
                           "store=direct",
                           "load=gather"}));
  }
  if (family == "fa2")
    return Config(draw.of(
        {"bm=32", "bm=64", "bn=16", "bn=48", "bn=128", "stages=1", "stages=2", "pack=1", "warp_rows=16"}));
  if (family != "decode") return {};
  return Config(draw.of({"bm=16",
                         "bm=32",
                         "bn=16",
                         "bn=32",
                         "bn=64",
                         "stages=2",
                         "stages=5",
                         "warps=1",
                         "warps=2",
                         "warps=8",
                         "blocks=2",
                         "partitions=3",
                         "warp_split_k=0 cluster=1 heads=1",
                         "heads=1",
                         "heads=2",
                         "balance=1 cluster=1",
                         "balance=1 cluster=1",
                         "balance=0",
                         "balance=0 cluster=2",
                         "balance=0 cluster=8"}));
}

// Any family and candidate, with some settings then changed at random where that leaves it valid.
Config draw_config(const Instance& instance, Draw& draw) {
  if (instance.description().batch_invariant) return {};
  const auto problem = erased_problem(instance.args());
  // The naive kernel is last, and has few paths to cover. The family that a call would get has the most say.
  const std::vector<Config> firsts = configs_for(instance, false);
  const int fast = std::max(static_cast<int>(firsts.size()) - 1, 1);
  const Config first = draw.one_in(12)  ? firsts.back()
                       : draw.one_in(2) ? firsts[draw.between(0, fast - 1)]
                                        : problem->select(current_gpu(), {}).candidates[0];
  const std::vector<Config> candidates =
      problem->select(current_gpu(), Config().set("family", first.word("family"))).candidates;
  Config config = candidates[draw.between(0, static_cast<int>(candidates.size()) - 1)];
  const attention::AttentionProblem& typed = attention::kOperation.typed(*problem);
  const attention::Families families = attention::kOperation.families_for(typed);
  const attention::AttentionFamily& family =
      **std::ranges::find(families, config.word("family"), &attention::AttentionFamily::name);
  for (int i = 0; i < 5; ++i) {
    const Config change = draw_change(family.name, draw);
    Config changed = config;
    for (const auto& [name, value] : change.entries()) changed.set(name, value);
    if (family.fits(typed, current_gpu(), changed)) config = changed;
  }
  return config;
}

class AttentionRandom : public AttentionGpuTest {};

TEST_F(AttentionRandom, TwoThousandMixes) {
  for (int kernel = 0; kernel < kKernels; ++kernel) {
    jobs_.emplace_back([kernel](Stream stream) {
      Draw draw(kernel);
      const Case variant = draw_variant(draw);
      const int most_queries = draw.of({1, 4, 16, 280, 280, 280});
      Config config;
      std::string complaint;
      for (int mix = 0; mix < kMixesPerKernel && complaint.empty(); ++mix) {
        Case c = variant;
        draw_mix(c, kernel % kMaskKinds, most_queries, draw);
        // The first mix chooses the config, so it has the most queries.
        if (mix == 0) {
          c.keys[0] += c.queries[0] =
              kernel % kMaskKinds == kMaskKinds - 1 ? std::min(most_queries, 64) : most_queries;
        }
        if (config.find("balance") == "0") c.partitions = 0;
        Instance instance(c);
        if (mix == 0) config = draw_config(instance, draw);
        complaint = run_and_check(instance, config, stream);
      }
      return complaint;
    });
  }
}

}  // namespace
}  // namespace hotforge::testing
