// Every candidate config, and every setting that can be pinned, on uneven shapes.
#include <fmt/core.h>

#include "tests/attention_gpu/jobs.h"

namespace hotforge::testing {
namespace {

class AttentionSmoke : public AttentionGpuTest {};
class AttentionConfigs : public AttentionGpuTest {};

// Many items for each block, items of one tile and of several, an empty sequence, and rows with no keys.
// Sharp scores make the running maximum move.
Case uneven(int depth, const TestMask& mask) {
  Case c{.queries = {389, 1, 0, 70, 130},
         .keys = {421, 777, 5, 33, 130},
         .mask = mask,
         .dtype = DType::bf16,
         .depth = depth,
         .sharpness = 4};
  c.queries.insert(c.queries.end(), 150, 3);
  c.keys.insert(c.keys.end(), 150, 9);
  c.operand = Operand::ragged;
  c.ragged_queries = true;
  return c;
}

Case paged(Case c, int page) {
  c.operand = Operand::paged;
  c.page = page;
  return c;
}

TEST_F(AttentionSmoke, EachFamilyTakesEachKindOfOperand) {
  on_each_family(uneven(128, causal()));
  on_each_family({.queries = {200, 70}, .keys = {300, 129}, .depth = 64});
  on_each_family(paged(uneven(256, causal()), 64));
  on_each_family(paged(uneven(128, window(100, 0)), 16));
  on_each_family(paged(uneven(72, prefix_lm()), 3));
}

Case narrow(Case c, bool queries_too) {
  c.e4m3_kv = true;
  c.e4m3_q = queries_too;
  c.k_descales = {0.5F, 1.5F, 0.8F};
  c.v_descales = {0.7F};
  if (queries_too) c.q_descales = {1.25F};
  return c;
}

// Two long decodes beside short ones, drafts and prompts, so that work tiles of both queues are cut.
Case skewed(int depth) {
  Case c = paged(uneven(depth, causal()), 16);
  c.queries = {1, 1, 4, 0, 40, 90};
  c.keys = {9000, 5001, 700, 0, 3000, 90};
  c.queries.insert(c.queries.end(), 40, 1);
  c.keys.insert(c.keys.end(), 40, 130);
  c.sinks = {1, 2, 3};
  return c;
}

TEST_F(AttentionSmoke, EachFamilyTakesE4m3AndDeepHeads) {
  on_each_family(narrow(paged(uneven(128, causal()), 16), false));
  on_each_family(narrow(paged(uneven(128, causal()), 16), true));
  on_each_family(narrow(paged(uneven(64, window(100, 0)), 1), true));
  on_each_family(narrow(uneven(256, causal()), false));
  on_each_family(paged(uneven(512, causal()), 32));
}

TEST_F(AttentionSmoke, Fa3CutsASkewedBatch) {
  if (current_gpu().arch != 90) GTEST_SKIP() << "FA3 needs SM90";
  for (const char* pins : {"", "store=direct", "bm=64", "chain=0"}) with_pins(skewed(128), pins);
  with_pins(narrow(skewed(128), true), "");
  with_pins(narrow(skewed(512), false), "");
}

TEST_F(AttentionConfigs, LongE4m3SumsLoseNothing) {
  Case c = narrow({.queries = {1}, .keys = {131072}, .heads = 2, .kv_heads = 1, .depth = 64}, true);
  c.v_descales = {0.5F};
  c.q = [](const Element&) { return 0.0; };
  c.v = [](const Element&) { return 1.0; };
  on_each_family(
      c, [](const Instance& instance) { return instance.out({}) == 0.5 ? "" : "the mean is not 0.5"; });
}

TEST_F(AttentionConfigs, EveryCandidateIsRight) {
  for (const int depth : {64, 128, 256}) {
    on_each_candidate(uneven(depth, causal()));
    on_each_candidate({.queries = {1100}, .keys = {1201}, .heads = 2, .kv_heads = 2, .depth = depth});
  }
  on_each_candidate(paged(uneven(128, causal()), 16));
  on_each_candidate(narrow(paged(uneven(128, causal()), 16), true));
  on_each_candidate(paged(uneven(64, window(127, 0)), 1));
  on_each_candidate({.queries = {700, 33}, .keys = {700, 500}, .mask = causal(), .heads = 7, .kv_heads = 1});
}

// Scores climb along the walk, which goes from the last key to the first: gently, past what fp16 weights
// hold, and past what an exponential holds.
TEST_F(AttentionConfigs, ScoresFarAboveTheFirstTilesMoveTheReference) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    for (const double step : {0.25, 2.0, 16.0, 512.0}) {
      on_each_family({.queries = {70},
                      .keys = {900},
                      .mask = causal(),
                      .dtype = dtype,
                      .q = [](const Element& at) { return at.column == 0 ? at.row % 9 - 4.0 : 0.0; },
                      .k = [=](const Element& at) { return at.column == 0 ? -step * (at.row >> 3) : 0.0; }});
    }
  }
}

TEST_F(AttentionConfigs, Fa3CutsALongCacheThatFewQueriesMeet) {
  if (current_gpu().arch != 90) GTEST_SKIP() << "FA3 needs SM90";
  const Case few{.queries = {50, 0, 19},
                 .keys = {3001, 9, 130},
                 .mask = causal(),
                 .sinks = {1, 2, 3, 4, 5, 6, 7, 8},
                 .sharpness = 4};
  with_pins(few, "family=fa3 split=1");
  Case ragged = paged(few, 16);
  ragged.ragged_queries = true;
  with_pins(ragged, "family=fa3 split=1 scheduler=transient");
  with_pins({.queries = {90}, .keys = {4000}, .mask = window(2500, 0), .depth = 256}, "family=fa3 split=1");
}

TEST_F(AttentionConfigs, Fa3CutsOneWorkTileForAllSms) {
  if (current_gpu().arch != 90) GTEST_SKIP() << "FA3 needs SM90";
  for (const int keys : {9001, 70001}) {
    Case c = paged(
        {.queries = {5}, .keys = {keys}, .mask = causal(), .heads = 4, .kv_heads = 1, .sharpness = 4}, 16);
    with_pins(c, "family=fa3");
    c.partitions = 128;
    with_pins(c, "family=fa3");
  }
}

TEST_F(AttentionConfigs, EveryFa3SettingIsRight) {
  if (current_gpu().arch != 90) GTEST_SKIP() << "FA3 needs SM90";
  for (const char* pins : {"bm=64",
                           "bm=192 bn=64",
                           "bn=16",
                           "bn=48 stages=4",
                           "bn=176",
                           "stages=1",
                           "bn=64 stages=3 q_buffers=3",
                           "swizzle=32",
                           "swizzle=64",
                           "pack=1",
                           "pack=2",
                           "scheduler=transient",
                           "scheduler=tiled",
                           "scheduler=queued",
                           "scheduler=balanced split=1",
                           "chain=0",
                           "chain=0 q_buffers=1",
                           "chain=1 q_buffers=1 store=direct",
                           "store=direct",
                           "pingpong=0",
                           "pingpong=1",
                           "num_qk_stages=2",
                           "num_qk_stages=4 swizzle=64 chain=0",
                           "num_qk_stages=2 chain=0",
                           "load=gather",
                           "load=gather swizzle=32",
                           "overlap=0",
                           "overlap=32"}) {
    with_pins(uneven(128, window(300, 0)), fmt::format("family=fa3 {}", pins));
  }
}

}  // namespace
}  // namespace hotforge::testing
