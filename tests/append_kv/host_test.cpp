// append_kv without a GPU: its threads' work, its arguments and its workload cases.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "hotforge/runtime.h"
#include "tests/append_kv/harness/instance.h"
#include "tests/fake_driver/fake_driver.h"
#include "tests/support/host.h"

namespace hotforge::append {
namespace {

using ::testing::HasSubstr;
using testing::refusal;
using ::testing::StartsWith;

template <class E>
constexpr DType kDType = kSame<E, Half>       ? DType::f16
                         : kSame<E, BFloat16> ? DType::bf16
                         : kSame<E, E4M3>     ? DType::e4m3
                                              : DType::f32;

template <class E, class Kv, class A, int kQkDepth, int kRotated, bool kAnyAlignment = false>
struct Traits {
  using Element = E;
  using KvElement = Kv;
  using Query = E;
  using Angle = A;
  static constexpr int kKvHeads = 2;
  static constexpr int kHeads = 3;
  static constexpr int kDepth = kQkDepth;
  static constexpr int kValueDepth = 16;
  static constexpr int kRotary = kRotated;
  static constexpr bool kUnaligned = kAnyAlignment;
};

// Runs every thread of the kernel, and a few past its last unit.
template <class T>
void expect_right(int most_tokens = 9) {
  const DType dtype = kDType<typename T::Element>;
  const Variant v{dtype,      kDType<typename T::KvElement>, T::kKvHeads, T::kDepth, T::kValueDepth,
                  T::kRotary, kDType<typename T::Angle>,     T::kHeads,   dtype,     T::kUnaligned};
  for (unsigned seed = 0; seed < 60; ++seed) {
    const testing::AppendInstance instance(v, seed, most_tokens);
    const Call call = kOperation.check(instance.args);
    ASSERT_EQ(call.variant, v);
    ASSERT_NE(instance.check(), "");
    for (i64 unit = 0; unit < unit_count(v, call.params) + kThreads; ++unit)
      Append<T>::move_unit(call.params, unit);
    for (int b = 0; b < call.params.batch; ++b) {
      int kept = INT32_MAX;
      for (int lane = 0; lane < 32; ++lane) kept = least(kept, kept_tokens(call.params, b, lane));
      write_lengths(call.params, b, kept);
    }
    ASSERT_EQ(instance.check(), "");
  }
}

TEST(AppendThreads, CopyIntoEveryKindOfCache) {
  expect_right<Traits<BFloat16, BFloat16, BFloat16, 8, 0>>(70);
}

TEST(AppendThreads, RotateAllColumnsOrTheFirst) {
  expect_right<Traits<Half, Half, Half, 32, 32>>();
  expect_right<Traits<float, float, BFloat16, 40, 16>>();
  expect_right<Traits<BFloat16, BFloat16, float, 13, 6, true>>();
}

TEST(AppendThreads, NarrowToE4m3) {
  expect_right<Traits<BFloat16, E4M3, float, 32, 16>>();
  expect_right<Traits<E4M3, E4M3, Half, 16, 16>>();
}

Tensor tensor(DType dtype, std::initializer_list<std::int64_t> shape) {
  return testing::unread(dtype, shape, 0);
}

AppendKvArgs good() {
  return {.k = tensor(DType::f16, {2, 3, 4, 64}),
          .v = tensor(DType::f16, {2, 3, 4, 32}),
          .k_cache = tensor(DType::f16, {9, 16, 4, 64}),
          .v_cache = tensor(DType::f16, {9, 16, 4, 32}),
          .kv_lengths = tensor(DType::i32, {2}),
          .page_table = tensor(DType::i32, {2, 5}),
          .rotary_cos = tensor(DType::f32, {100, 16}),
          .rotary_sin = tensor(DType::f32, {100, 16}),
          .q = tensor(DType::f16, {2, 3, 8, 64}),
          .q_out = tensor(DType::f16, {2, 3, 8, 64})};
}

TEST(AppendArguments, BadOnesAreRefusedByNameAndLaunchNothing) {
  using A = AppendKvArgs&;
  Runtime runtime(RuntimeOptions{});
  const auto after = [&](void (*change)(A)) {
    AppendKvArgs args = good();
    change(args);
    return refusal([&] { append_kv(args, nullptr, {.runtime = &runtime}); });
  };
  fake::reset();
  EXPECT_THAT(after([](A a) { a.kv_lengths = {}; }), StartsWith("kv_lengths is absent"));
  EXPECT_THAT(after([](A a) { a.k.shape[0] = 3; }), StartsWith("k is fp16 [3, 3, 4, 64]"));
  EXPECT_THAT(after([](A a) { a.v.dtype = DType::bf16; }), StartsWith("v is bf16"));
  EXPECT_THAT(after([](A a) { a.k_cache.dtype = DType::f32; }), StartsWith("k is fp16, and k_cache fp32"));
  EXPECT_THAT(after([](A a) { a.v_cache.shape[3] = 64; }), StartsWith("v_cache is fp16 [9, 16, 4, 64]"));
  EXPECT_THAT(after([](A a) { a.k_cache.strides[0] = 0; }), StartsWith("k_cache has stride 0"));
  EXPECT_THAT(after([](A a) { a.page_table = {}; }), HasSubstr("[B, max_len, Hkv, D]"));
  EXPECT_THAT(after([](A a) { a.slot_table = a.kv_lengths; }), StartsWith("more than one of"));
  EXPECT_THAT(after([](A a) { a.k_descale = tensor(DType::f32, {1}); }), StartsWith("k_descale is given"));
  EXPECT_THAT(after([](A a) { a.rotary_sin = {}; }), StartsWith("rotary_sin is absent"));
  EXPECT_THAT(after([](A a) { a.rotary_cos.shape[1] = a.rotary_sin.shape[1] = 64; }),
              HasSubstr("half as many"));
  EXPECT_THAT(after([](A a) { a.q_out = {}; }), StartsWith("q_out is absent"));
  EXPECT_THAT(after([](A a) { a.q = {}; }), StartsWith("q is absent"));
  EXPECT_THAT(after([](A a) { a.out_lengths = a.kv_lengths; }), HasSubstr("shares memory with kv_lengths"));
  EXPECT_THAT(after([](A a) { a.k.data = a.k_cache.data; }), HasSubstr("shares memory with k,"));
  EXPECT_THAT(fake::record().launches, ::testing::IsEmpty());
  EXPECT_EQ(after([](A a) { a.q_out = a.q; }), "no error");
  EXPECT_EQ(fake::record().launches.size(), 1);
}

TEST(AppendCases, ARecordedCallReadsBackAsTheSameKernel) {
  for (const Variant& v : {Variant{.kv_heads = 2, .depth = 8, .value_depth = 8},
                           Variant{DType::f16, DType::e4m3, 1, 10, 3, 4, DType::f32, 2, DType::bf16, true}}) {
    const testing::AppendInstance instance(v, 1);
    const auto problem = kOperation.problem(&instance.args);
    Json object;
    problem->write_case(object);
    CaseReader reader(object);
    EXPECT_EQ(kOperation.typed(*kOperation.read_case(reader)).variant, v);
    reader.finish();
  }
}

}  // namespace
}  // namespace hotforge::append
