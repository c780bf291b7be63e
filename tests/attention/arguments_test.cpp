// What attention, merge and q_tma make of their arguments, without a GPU.
#include <fmt/format.h>

#include "hotforge/q_tma.h"
#include "hotforge/runtime.h"
#include "tests/attention/host.h"

namespace hotforge::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::StartsWith;
using Shape = std::initializer_list<std::int64_t>;

Tensor bf16(Shape shape) { return unread(DType::bf16, shape, 0); }
Tensor fp32(Shape shape) { return unread(DType::f32, shape, 0); }
Tensor ints(Shape shape) { return unread(DType::i32, shape, 0); }

AttentionArgs good() {
  return {.q = bf16({2, 10, 8, 64}),
          .k = bf16({2, 20, 2, 64}),
          .v = bf16({2, 20, 2, 64}),
          .out = bf16({2, 10, 8, 64})};
}

template <class Args>
struct Mistake {
  std::string message;
  std::function<void(Args&)> make;
};

template <class Args>
void expect_refusals(const Args& right, const std::vector<Mistake<Args>>& mistakes) {
  const Operation& operation =
      operation_named(std::is_same_v<Args, MergeArgs> ? "merge_attention" : "attention");
  EXPECT_EQ(refusal([&] { (void)operation.signature(&right); }), "no error");
  for (const Mistake<Args>& mistake : mistakes) {
    Args args = right;
    EXPECT_THAT(refusal([&] {
                  mistake.make(args);
                  (void)operation.signature(&args);
                }),
                StartsWith(mistake.message));
  }
}

TEST(AttentionArguments, BadTensorsAreRefusedByName) {
  using A = AttentionArgs;
  expect_refusals(good(),
                  {
                      {"q is absent", [](A& a) { a.q = {}; }},
                      {"q is int32 [2, 10, 8, 64]", [](A& a) { a.q.dtype = DType::i32; }},
                      {"q is bf16 [20, 8, 64]",
                       [](A& a) {
                         a.q = bf16({20, 8, 64});
                       }},
                      {"q is bf16 [2, -1, 8, 64]", [](A& a) { a.q.shape[1] = -1; }},
                      {"q is bf16 [2, 10, 8, 64] with a null pointer", [](A& a) { a.q.data = nullptr; }},
                      {"q starts at", [](A& a) { a.q.data = static_cast<char*>(a.q.data) + 1; }},
                      {"q has a last stride of 2", [](A& a) { a.q.strides[3] = 2; }},
                      {"q is bf16 [2, 10, 8, 5000], with 5000 columns",
                       [](A& a) {
                         a.q = bf16({2, 10, 8, 5000});
                       }},
                      {"q is bf16 [2, 10, 0, 64]",
                       [](A& a) {
                         a.q = bf16({2, 10, 0, 64});
                       }},
                      {"k is fp16", [](A& a) { a.k.dtype = DType::f16; }},
                      {"k is bf16 [2, 20, 2, 32]",
                       [](A& a) {
                         a.k = bf16({2, 20, 2, 32});
                       }},
                      {"k is bf16 [3, 20, 2, 64]",
                       [](A& a) {
                         a.k = a.v = bf16({3, 20, 2, 64});
                       }},
                      {"k has 3 heads and q has 8",
                       [](A& a) {
                         a.k = a.v = bf16({2, 20, 3, 64});
                       }},
                      {"k has a last stride of 2", [](A& a) { a.k.strides[3] = 2; }},
                      {"v is bf16 [2, 19, 2, 64]",
                       [](A& a) {
                         a.v = bf16({2, 19, 2, 64});
                       }},
                      {"out is absent", [](A& a) { a.out = {}; }},
                      {"out is bf16 [2, 10, 8, 64]",
                       [](A& a) {
                         a.v = bf16({2, 20, 2, 32});
                       }},
                      {"out has stride 0 in dimension 1", [](A& a) { a.out.strides[1] = 0; }},
                      {"lse is fp32 [2, 10, 8]",
                       [](A& a) {
                         a.lse = fp32({2, 10, 8});
                       }},
                      {"lse is bf16",
                       [](A& a) {
                         a.lse = bf16({2, 8, 10});
                       }},
                      {"sinks is fp32 [2]", [](A& a) { a.sinks = fp32({2}); }},
                  });
}

TEST(AttentionArguments, BadLengthsTablesAndScalarsAreRefusedByName) {
  using A = AttentionArgs;
  expect_refusals(
      good(),
      {
          {"q is bf16 [2, 10, 8, 64]", [](A& a) { a.q_offsets = ints({3}); }},
          {"q_lengths is int32 [3]", [](A& a) { a.q_lengths = ints({3}); }},
          {"kv_lengths is int64 [2]", [](A& a) { a.kv_lengths = unread(DType::i64, {2}); }},
          {"kv_lengths is absent", [](A& a) { a.slot_table = ints({2}); }},
          {"kv_lengths is absent",
           [](A& a) {
             a.page_table = ints({2, 4});
           }},
          {"kv_lengths is absent", [](A& a) { a.lengths_exclude_new = true; }},
          {"new_key_offsets is int32 [2]", [](A& a) { a.new_key_offsets = ints({2}); }},
          {"page_table is int32 [2]", [](A& a) { a.page_table = a.kv_lengths = ints({2}); }},
          {"more than one of kv_offsets, slot_table", [](A& a) { a.slot_table = a.kv_offsets = ints({2}); }},
          {"scale is nan", [](A& a) { a.scale = NAN; }},
          {"softcap is -1", [](A& a) { a.softcap = -1; }},
          {"softcap is inf", [](A& a) { a.softcap = INFINITY; }},
          {"max_queries is -1", [](A& a) { a.max_queries = -1; }},
          {"max_keys is -1", [](A& a) { a.max_keys = -1; }},
      });
}

TEST(AttentionArguments, BadMasksAreRefusedByName) {
  using A = AttentionArgs;
  expect_refusals(
      good(), {
                  {"window is (-2, 0)", [](A& a) { a.mask = Mask::window(-2, 0); }},
                  {"chunk size is 0", [](A& a) { a.mask = Mask::chunked(0); }},
                  {"the mask tensor is absent", [](A& a) { a.mask = Mask::tensor({}); }},
                  {"the mask tensor is fp32 [2, 10, 19]",
                   [](A& a) {
                     a.mask = Mask::tensor(fp32({2, 10, 19}));
                   }},
                  {"the mask tensor is fp32 [2, 2, 10, 20]",
                   [](A& a) {
                     a.mask = Mask::tensor(fp32({2, 2, 10, 20}));
                   }},
                  {"the mask tensor is int32",
                   [](A& a) {
                     a.mask = Mask::tensor(ints({2, 10, 20}));
                   }},
                  {"the ALiBi slopes is fp32 [2]", [](A& a) { a.mask = Mask::alibi(fp32({2})); }},
                  {"the key range's end is int32 [3]", [](A& a) { a.mask = Mask::key_range({}, ints({3})); }},
                  {"the mask's functor is empty", [](A& a) { a.mask = Mask::custom({}); }},
                  {"functor name is \"a b\"", [](A& a) { a.mask = Mask::custom(Functor("a b", "")); }},
                  {"functor f has a field named \"x;\"",
                   [](A& a) { a.mask = Mask::custom(Functor("f", "").bind("x;", 1)); }},
                  {"functor f binds x as an output",
                   [](A& a) { a.mask = Mask::custom(Functor("f", "").bind_output("x", ints({1}))); }},
              });
}

TEST(AttentionArguments, BadMergesAreRefusedByName) {
  const Tensor values = bf16({10, 8, 64});
  const Tensor lse = fp32({8, 10});
  expect_refusals(MergeArgs{values, lse, values, lse, values, lse},
                  {
                      {"a is absent", [](MergeArgs& a) { a.a = {}; }},
                      {"a_lse is fp32 [10, 8]",
                       [](MergeArgs& a) {
                         a.a_lse = fp32({10, 8});
                       }},
                      {"b is fp16", [](MergeArgs& a) { a.b.dtype = DType::f16; }},
                      {"b_lse is absent", [](MergeArgs& a) { a.b_lse = {}; }},
                      {"out has a last stride of 2", [](MergeArgs& a) { a.out.strides[2] = 2; }},
                      {"out_lse has stride 0", [](MergeArgs& a) { a.out_lse.strides[0] = 0; }},
                  });
}

TEST(AttentionArguments, APlanTakesOtherSizesButNotAnotherVariant) {
  Runtime runtime{RuntimeOptions()};
  const AttentionPlan plan = prepare(good(), {.pins = Config("family=naive"), .runtime = &runtime});
  const auto run = [&](const AttentionArgs& args) { return refusal([&] { plan.run(args); }); };
  AttentionArgs args = good();
  args.q = bf16({777, 8, 64});
  args.out = bf16({777, 8, 64});
  args.q_offsets = ints({3});
  args.sinks = fp32({8});
  args.scale = 3;
  EXPECT_EQ(run(args), "no error");
  args.mask = Mask::causal();
  EXPECT_THAT(run(args), HasSubstr("mask=causal\" but the plan is for"));
  args = good();
  args.q.strides[2] = 65;
  EXPECT_THAT(run(args), HasSubstr("unaligned mask=none\" but the plan is for"));
}

std::string text(const QTmaLayout& l) {
  const auto first = [](const auto& values, int count) {
    return fmt::join(values.begin(), values.begin() + count, ", ");
  };
  return fmt::format("{} | {} | {} | {} x {}", first(l.dims, l.rank), first(l.byte_strides, l.rank - 1),
                     first(l.box, l.rank), l.copies_per_stage, l.copy_bytes);
}

// Each answer is: dims | byte strides | box | copies x bytes.
TEST(QTmaLayout, MatchesTheWorkedTable) {
  EXPECT_EQ(text(q_tma_layout(bf16({1000, 32, 128}))), "128, 32, 1000 | 256, 8192 | 64, 1, 128 | 2 x 16384");
  EXPECT_EQ(text(q_tma_layout(bf16({300, 16, 80}))), "80, 16, 300 | 160, 2560 | 64, 1, 128 | 2 x 16384");
  EXPECT_EQ(text(q_tma_layout(bf16({7, 32, 128}), {.group = 4, .decoding = true})),
            "128, 4, 8, 7 | 256, 1024, 8192 | 64, 8, 1, 1 | 2 x 1024");
  EXPECT_EQ(text(q_tma_layout(bf16({512, 64, 128}), {.group = 8, .fuse_gqa = true})),
            "128, 8, 8, 512 | 256, 2048, 16384 | 64, 8, 1, 16 | 2 x 16384");
  EXPECT_EQ(text(q_tma_layout(bf16({256, 8, 96}), {.num_qk_stages = 2})),
            "96, 8, 256 | 192, 1536 | 64, 1, 128 | 1 x 16384");
  EXPECT_EQ(text(q_tma_layout(unread(DType::e4m3, {100, 32, 512}),
                              {.bm = 64, .group = 8, .swizzle = 64, .fuse_gqa = true, .num_qk_stages = 4})),
            "512, 8, 4, 100 | 512, 4096, 16384 | 64, 8, 1, 8 | 2 x 4096");
}

TEST(QTmaLayout, TakesOddGroupsViewsAndBatches) {
  EXPECT_EQ(text(q_tma_layout(bf16({50, 28, 64}), {.group = 7, .fuse_gqa = true})),
            "64, 7, 4, 50 | 128, 896, 3584 | 64, 7, 1, 18 | 1 x 16128");
  EXPECT_EQ(
      text(q_tma_layout(bf16({7, 32, 128}),
                        {.bm = 0, .group = 16, .decoding = true, .fuse_gqa = true, .num_qk_stages = 3})),
      "128, 16, 2, 7 | 256, 4096, 8192 | 64, 16, 1, 1 | 2 x 2048");
  const Tensor transposed(nullptr, DType::f16, {3, 50, 4, 64}, {12800, 64, 3200, 1});
  EXPECT_EQ(text(q_tma_layout(transposed, {.swizzle = 32})),
            "64, 4, 50, 3 | 6400, 128, 25600 | 16, 1, 128, 1 | 4 x 4096");
}

TEST(QTmaLayout, RefusesWhatTmaCannotDescribe) {
  const auto complaint = [](const Tensor& q, const QTmaOptions& options) {
    return refusal([&] { q_tma_layout(q, options); });
  };
  const Tensor q = bf16({100, 8, 128});
  EXPECT_THAT(complaint({}, {}), StartsWith("q is absent"));
  EXPECT_THAT(complaint(bf16({0, 8, 128}), {}), StartsWith("q is bf16 [0, 8, 128]"));
  EXPECT_THAT(complaint(bf16({100, 8, 127}), {}), HasSubstr("not a multiple of 16 bytes"));
  EXPECT_THAT(complaint(q, {.swizzle = 16}), StartsWith("swizzle is 16"));
  EXPECT_THAT(complaint(q, {.group = 3}), StartsWith("group is 3"));
  EXPECT_THAT(complaint(q, {.bm = 257}), StartsWith("bm is 257"));
  EXPECT_THAT(complaint(q, {.bm = 4, .group = 8, .fuse_gqa = true}), StartsWith("bm is 4"));
  EXPECT_THAT(complaint(q, {.num_qk_stages = 3}), StartsWith("num_qk_stages is 3"));
}

}  // namespace
}  // namespace hotforge::testing
