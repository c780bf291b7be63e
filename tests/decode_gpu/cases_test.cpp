// Split keys and e4m3 caches: known answers, and every setting of the decode kernel against fp64.
#include <fmt/core.h>

#include "templates/common/numeric.cuh"
#include "tests/attention_gpu/jobs.h"

namespace hotforge::testing {
namespace {

using Values = std::function<double(const Element&)>;

Values all(double value) {
  return [=](const Element&) { return value; };
}

double row_index(const Element& at) { return at.row; }

Answer gives(const Values& wanted) {
  return [=](const Instance& instance) -> std::string {
    const Case& c = instance.description();
    for (Element at{}; at.batch < std::ssize(c.queries); ++at.batch) {
      for (at.row = 0; at.row < c.queries[at.batch]; ++at.row) {
        for (at.head = 0; at.head < c.heads; ++at.head) {
          for (at.column = 0; at.column < c.depth; ++at.column) {
            if (!(std::abs(instance.out(at) - wanted(at)) <= 1e-3 * std::abs(wanted(at))))
              return fmt::format("out is {}, not {}; in {}", instance.out(at), wanted(at), c.text());
          }
        }
      }
    }
    return {};
  };
}

// One sequence that many teams share, then many that each team takes several of, with empty ones among them.
Case skewed(int depth, const TestMask& mask, int most_queries = 1) {
  Case c{.queries = {1, most_queries, 0, 1},
         .keys = {70, 3001, 9, 0},
         .mask = mask,
         .dtype = DType::bf16,
         .depth = depth,
         .sharpness = 4};
  for (int b = 0; b < 40; ++b) {
    c.queries.push_back(1 + b % most_queries);
    c.keys.push_back(most_queries + b * b % 97);
  }
  return c;
}

Case paged(Case c, int page) {
  c.operand = Operand::paged;
  c.page = page;
  c.ragged_queries = true;
  return c;
}

Case e4m3(Case c) {
  c.e4m3_kv = true;
  c.k_descales = {0.5F, 1.25F, 0.1F};
  c.v_descales = {2, 0.3F, 0.75F, 1, 0.5F};
  return c;
}

class DecodeSmoke : public AttentionGpuTest {};
class DecodeConfigs : public AttentionGpuTest {};

class DecodeCases : public AttentionGpuTest {
 protected:
  // Checks the known answer, and then the same shape on random data.
  void expect(Case c, const Values& wanted) {
    on_each_family(c, gives(wanted));
    c.q = c.k = c.v = nullptr;
    on_each_family(c);
  }
};

TEST_F(DecodeSmoke, TakesEachKindOfOperand) {
  with_pins(skewed(128, causal()), "family=decode");
  with_pins(paged(skewed(64, window(500, 0), 5), 1), "family=decode");
  with_pins(e4m3(paged(skewed(128, causal(), 3), 16)), "family=decode");
  with_pins(paged({.queries = {1}, .keys = {1000}, .mask = causal(), .depth = 256}, 64), "family=decode");
}

TEST_F(DecodeConfigs, EveryCandidateIsRight) {
  for (const Case& c : {paged(skewed(128, causal()), 16), paged(skewed(64, causal(), 16), 3), skewed(256, {}),
                        e4m3(paged(skewed(128, causal(), 4), 64)),
                        Case{.queries = {1}, .keys = {1500}, .heads = 32, .kv_heads = 8}}) {
    for (const Config& config : configs_for(Instance(c), true)) {
      if (config.word("family") == "decode") with_pins(c, config.text());
    }
  }
}

TEST_F(DecodeConfigs, EverySettingIsRight) {
  std::vector<const char*> settings{"heads=1",
                                    "heads=2",
                                    "bm=32",
                                    "bn=32 warps=2",
                                    "bn=64 warps=1",
                                    "stages=2",
                                    "stages=8 warps=1",
                                    "warp_split_k=0",
                                    "warp_split_k=0 balance=0",
                                    "balance=0",
                                    "blocks=2 warps=2 stages=2",
                                    "partitions=1",
                                    "partitions=3"};
  if (current_gpu().arch >= 90) settings.insert(settings.end(), {"cluster=2", "cluster=8 bm=32"});
  if (current_gpu().arch == 90) settings.insert(settings.end(), {"cluster=16", "warps=8 stages=2"});
  for (const char* pins : settings) {
    with_pins(paged(skewed(128, window(2500, 0), 7), 8), fmt::format("family=decode {}", pins));
    with_pins(e4m3(skewed(80, causal(), 2)), fmt::format("family=decode {}", pins));
  }
}

TEST_F(DecodeConfigs, HeadsThatCopyTogetherKeepTheirOwnKeysAndMasks) {
  for (const int heads : {4, 8}) {
    for (Case c : {paged(skewed(64, stripes() | window(40, 0), 3), 1), e4m3(paged(skewed(32, causal()), 24)),
                   skewed(128, {})}) {
      c.heads = 16;
      c.kv_heads = 8;
      c.strides = heads == 4 ? Strides::transposed : Strides::interleaved;
      with_pins(
          c, fmt::format("family=decode warps={0} heads={0} stages=2", current_gpu().arch == 90 ? heads : 4));
    }
  }
}

TEST_F(DecodeConfigs, APlanForTokensTakesPrompts) {
  for (const char* pins : {"family=decode balance=1", "family=decode balance=0"}) {
    with_pins(paged({.queries = {300, 1, 17, 90}, .keys = {900, 2000, 17, 40}, .mask = causal()}, 16), pins);
  }
}

TEST_F(DecodeCases, WindowUnderSplitK) {
  for (const int partitions : {1, 2, 7}) {
    for (const int queries : {300, 3}) {
      expect({.queries = {queries},
              .keys = {1024},
              .mask = window(64, -1),
              .q = all(0),
              .v = row_index,
              .partitions = partitions},
             [=](const Element& at) { return (1983 - queries + at.row) / 2.0; });
    }
  }
}

TEST_F(DecodeCases, SinkIsCountedOnce) {
  for (const int partitions : {1, 2, 16}) {
    expect({.queries = {1},
            .keys = {4096},
            .mask = window(0, 0),
            .sinks = {0},
            .q = all(0),
            .v = all(1),
            .partitions = partitions},
           all(0.5));
    // Here every part has keys, and together they weigh as much as the sink.
    expect({.queries = {1},
            .keys = {4096},
            .sinks = {std::log(4096.0F)},
            .q = all(0),
            .v = all(1),
            .partitions = partitions},
           all(0.5));
  }
}

TEST_F(DecodeCases, PartsMergeExactlyWhateverTheScores) {
  for (const char* pins : {"family=decode", "family=decode balance=1"}) {
    // A merge by LSE would lose the parts' sizes beside so large a score.
    with_pins({.queries = {1}, .keys = {1100}, .q = all(4000), .k = all(-4000), .v = row_index}, pins,
              gives(all(549.5)));
    const Values spike = [](const Element& at) { return at.row == 200 ? 1e17 : at.row % 5 * -1e17; };
    with_pins(
        {.queries = {2}, .keys = {3000}, .dtype = DType::bf16, .q = all(1e17), .k = spike, .v = row_index},
        pins, gives(all(200)));
  }
}

TEST_F(DecodeCases, LongE4m3Sums) {
  on_each_family({.queries = {1},
                  .keys = {131072},
                  .heads = 4,
                  .kv_heads = 1,
                  .q = all(0),
                  .k = all(1),
                  .v = all(1),
                  .e4m3_kv = true,
                  .v_descales = {0.5F},
                  .partitions = 1},
                 gives(all(0.5)));
}

TEST_F(DecodeCases, EveryE4m3ValueIsExact) {
  const Values code = [](const Element& at) {
    E4M3 value{};
    value.bits = at.column % 127 | at.batch << 7;
    return static_cast<double>(value);
  };
  for (const DType dtype : {DType::f16, DType::bf16}) {
    on_each_family({.queries = {1, 1}, .keys = {1, 1}, .dtype = dtype, .v = code, .e4m3_kv = true},
                   gives(code));
  }
}

TEST_F(DecodeCases, E4m3TakesAnyDescalesDepthAndQueries) {
  for (const int depth : {16, 48, 64, 256}) on_each_family(e4m3(paged(skewed(depth, causal(), 2), 5)));
  Case c =
      e4m3({.queries = {2, 1}, .keys = {400, 77}, .dtype = DType::bf16, .softcap = 20, .sinks = {1, -1}});
  c.k_descales = {-0.5F, 0, 2};
  on_each_family(c);
  // bf16 queries far outside fp16's range.
  for (const double size : {1e-12, 1e12}) {
    on_each_family({.queries = {2},
                    .keys = {400},
                    .dtype = DType::bf16,
                    .sharpness = size,
                    .e4m3_kv = true,
                    .k_descales = {static_cast<float>(1 / size)}});
  }
}

TEST_F(DecodeCases, ShapesOfMaxTests) {
  struct Shape {
    int heads, group, keys;
  };
  for (const int depth : {64, 128}) {
    for (const Shape& s : {Shape{1, 1, 11}, {2, 1, 523}, {24, 3, 29}, {32, 16, 2008}, {32, 4, 5000}}) {
      for (const int partitions : {0, 1, 2, 4, 32}) {
        for (const int keys_seen : {1 << 20, 77, 89}) {
          with_pins({.queries = {1},
                     .keys = {s.keys},
                     .mask = window(keys_seen - 1, 0),
                     .dtype = DType::bf16,
                     .heads = s.heads,
                     .kv_heads = s.heads / s.group,
                     .depth = depth,
                     .partitions = partitions},
                    "");
        }
      }
    }
  }
}

TEST_F(DecodeCases, MoreHeadsAndRowsThanBlocks) {
  with_pins({.queries = {1, 2}, .keys = {300, 70}, .heads = 160, .kv_heads = 160, .depth = 32},
            "family=decode");
  with_pins(
      {.queries = {16, 3}, .keys = {700, 70}, .mask = causal(), .heads = 71, .kv_heads = 1, .depth = 64},
      "family=decode");
}

}  // namespace
}  // namespace hotforge::testing
