#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <map>
#include <random>
#include <set>

#include "base/bucket.h"
#include "base/gpu.h"
#include "base/hash.h"
#include "base/overlap.h"
#include "base/parallel.h"
#include "base/tensor.h"
#include "hotforge/config.h"
#include "hotforge/mask.h"
#include "tests/support/host.h"

namespace hotforge {
namespace {

using ::testing::HasSubstr;
using testing::refusal;

// From `least` up to but not including `end`, whatever the size of the test.
std::int64_t pick(std::int64_t least, std::int64_t end) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(least, end));
}

std::string text_of(const std::string& alphabet) {
  return *rc::gen::resize(12, rc::gen::container<std::string>(rc::gen::elementOf(alphabet)));
}

std::int64_t any_size() { return pick(0, std::int64_t{1} << pick(1, 40)); }

// Keys

// Caches hold these values, so they may never change. They are the reference implementation's.
TEST(Hash, IsXxh3) {
  EXPECT_EQ(hash128(""), "99aa06d3014798d86001c324468d497f");
  EXPECT_EQ(hash64(""), 0x2d06800538d394c2);
}

RC_GTEST_PROP(Hash, AnyBitChangesIt, (std::string bytes)) {
  bytes += 'x';
  const std::string before = hash128(bytes);
  bytes[pick(0, std::ssize(bytes))] ^= static_cast<char>(1 << pick(0, 8));
  RC_ASSERT(before.size() == 32U);
  RC_ASSERT(hash128(bytes) != before);
}

TEST(Gpu, KnownNamesGiveTargets) {
  EXPECT_EQ(known_gpu("H100").target(), "sm_90a");
  EXPECT_EQ(known_gpu("a100").target(), "sm_80");
  EXPECT_EQ(known_gpu("b200").target(), "sm_100a");
  EXPECT_THAT(refusal([] { known_gpu("v100"); }), HasSubstr("\"v100\"; use one of a100, "));
}

// Buckets

RC_GTEST_PROP(Bucket, RoundsUpToAPowerOfTwo, ()) {
  const std::int64_t size = any_size();
  RC_ASSERT(Bucket::round(size) == (size == 0 ? 0 : std::int64_t(std::bit_ceil<std::uint64_t>(size))));
}

RC_GTEST_PROP(Bucket, TextReadsBackAndDistanceIsAMetric, ()) {
  const auto any = [] { return Bucket().add("batch", any_size()).add("keys", any_size()); };
  const Bucket a = any();
  const Bucket b = any();
  const Bucket c = any();
  RC_ASSERT(Bucket(a.text()).text() == a.text());
  RC_ASSERT(a.distance(Bucket(a.text())) == 0);
  RC_ASSERT((a.distance(b) == 0) == (a.text() == b.text()));
  RC_ASSERT(a.distance(b) == b.distance(a));
  RC_ASSERT(a.distance(c) <= a.distance(b) + b.distance(c));
}

TEST(Bucket, EachAxisCountsAlone) {
  const Bucket square("batch=64 keys=64");
  EXPECT_EQ(square.distance(Bucket("batch=1 keys=4096")), 12);
  for (const char* other : {"batch=64", "keys=64 batch=64", "batch=x keys=64", ""}) {
    EXPECT_TRUE(std::isinf(square.distance(Bucket(other)))) << other;
  }
}

// Configs

RC_GTEST_PROP(Config, OrderCaseAndSeparatorsDoNotChangeTheText, (unsigned seed)) {
  std::map<std::string, std::string> values{{"family", "fa3"}};
  for (auto i = pick(0, 6); i > 0; --i) {
    values["a" + text_of("fz_9")] = pick(0, 2) == 0 ? std::to_string(pick(-999, 999)) : "w" + text_of("ab1");
  }
  std::string canonical = "family=fa3";
  std::vector<std::string> pairs;
  for (const auto& [name, value] : values) {
    pairs.push_back(name + "=" + value);
    if (name != "family") canonical += " " + pairs.back();
  }
  std::mt19937 random(seed);
  std::shuffle(pairs.begin(), pairs.end(), random);
  std::string written;
  for (const std::string& pair : pairs) written += text_of(" ,\t\r\n") + pair + ",";
  for (char& c : written) c = random() % 2 == 0 ? c : static_cast<char>(std::toupper(c));
  RC_ASSERT(Config(written).text() == canonical);
  RC_ASSERT(Config(written) == Config(canonical));
}

RC_GTEST_PROP(Config, AnyTextIsRefusedOrSafeInSource, ()) {
  const std::string text = "a=" + text_of("ab01-== ;\"\n\xFF");
  Config config;
  if (refusal([&] { config = Config(text); }) != "no error") return;
  RC_ASSERT(config.text().find_first_not_of("ab01-= ") == std::string::npos);
  RC_ASSERT(Config(config.text()) == config);
}

TEST(Config, ErrorsNameTheValue) {
  EXPECT_EQ(Config("bn=0064").set("bm", 1).set("BM", 2).text(), "bm=2 bn=64");
  EXPECT_THAT(refusal([] { Config("bn"); }), HasSubstr("\"bn\"; write NAME=VALUE"));
  EXPECT_THAT(refusal([] { Config("bn=1 BN=2"); }), HasSubstr("bn twice"));
  EXPECT_THAT(refusal([] { Config("bn=99999999999"); }), HasSubstr("99999999999"));
  EXPECT_THAT(refusal([] { Config(std::string(5000, ' ')); }), HasSubstr("5000 characters"));
  EXPECT_THAT(refusal([] { (void)Config("bn=big").number("bn"); }), HasSubstr("\"big\"; use a whole number"));
  EXPECT_THAT(refusal([] { (void)Config("bn=1").word("bm"); }), HasSubstr("no value named bm"));
}

// Tensors

void* address(std::int64_t value) { return reinterpret_cast<void*>(4096 + value); }

RC_GTEST_PROP(Tensor, RowMajorStridesNumberTheElementsInOrder, ()) {
  const Tensor t(address(0), DType::f16, {pick(0, 5), pick(0, 5), pick(0, 5)});
  std::int64_t next = 0;
  for (int i = 0; i < t.shape[0]; ++i) {
    for (int j = 0; j < t.shape[1]; ++j) {
      for (int k = 0; k < t.shape[2]; ++k) {
        RC_ASSERT(i * t.strides[0] + j * t.strides[1] + k * t.strides[2] == next);
        ++next;
      }
    }
  }
  RC_ASSERT(elements(t) == next);
}

RC_GTEST_PROP(Tensor, RowsAreAlignedIfEachRowIs, ()) {
  const std::int64_t start = 8 * pick(0, 4);
  const Tensor t(address(start), DType::bf16, {pick(1, 4), pick(1, 4), 8},
                 {4 * pick(-1, 8), 4 * pick(-1, 8), 1});
  bool aligned = true;
  for (int i = 0; i < t.shape[0]; ++i) {
    for (int j = 0; j < t.shape[1]; ++j) {
      const std::int64_t offset = 2 * (i * t.strides[0] + j * t.strides[1]);
      aligned &= offset >= 0 && (start + offset) % 16 == 0;
    }
  }
  RC_ASSERT(rows_aligned(t, 16) == aligned);
}

TEST(Tensor, DtypeNamesReadBack) {
  for (int i = 0; i <= static_cast<int>(DType::boolean); ++i) {
    EXPECT_EQ(parse_dtype("dtype", to_string(static_cast<DType>(i))), static_cast<DType>(i));
  }
  EXPECT_EQ(parse_dtype("dtype", "BFloat16"), DType::bf16);
  for (const char* bad : {"", "fp64"}) {
    EXPECT_THAT(refusal([&] { parse_dtype("kv_dtype", bad); }), HasSubstr("kv_dtype is \""));
  }
}

TEST(Tensor, RefusalsNameTheArgument) {
  const auto check = [](const Tensor& q) {
    return refusal([&] {
      expect("q", q, {DType::f16}, {kAnySize, 4}, "[S, D]");
      expect_rows("q", q);
      expect_distinct("q", q);
    });
  };
  EXPECT_EQ(check({address(0), DType::f16, {3, 4}}), "no error");
  EXPECT_EQ(check({nullptr, DType::f16, {0, 4}, {0, 0}}), "no error");
  EXPECT_EQ(check({}), "q is absent; pass fp16 [S, D] = [any, 4]");
  EXPECT_THAT(check({address(0), DType::f32, {3, 4}}), HasSubstr("q is fp32 [3, 4]"));
  EXPECT_THAT(check({address(0), DType::f16, {-3, 4}}), HasSubstr("[-3, 4]"));
  EXPECT_THAT(check({nullptr, DType::f16, {3, 4}}), HasSubstr("null pointer"));
  EXPECT_THAT(check({address(1), DType::f16, {3, 4}}), HasSubstr("2-byte elements"));
  EXPECT_THAT(check({address(0), DType::f16, {3, 4}, {8, 2}}), HasSubstr("last stride of 2"));
  EXPECT_THAT(check({address(0), DType::f16, {3, 4}, {0, 1}}), HasSubstr("stride 0 in dimension 0"));
  EXPECT_THAT(refusal([] { Tensor(nullptr, DType::u8, {1, 1, 1, 1, 1, 1}); }), HasSubstr("6 dimensions"));
  EXPECT_THAT(refusal([] { Tensor(nullptr, DType::u8, {1, 1}, {1}); }), HasSubstr("1 entries"));
  EXPECT_THAT(refusal([] { Tensor(nullptr, DType::u8, {1L << 40, 1L << 40}); }), HasSubstr("2^63"));
}

// Functors

constexpr int kFieldKinds = 6;

void bind(Functor& functor, const std::string& name, std::int64_t kind, int value) {
  const Tensor tensor(address(4 * value), kind == 5 ? DType::f32 : DType::i32, {value + 1});
  if (kind == 0) functor.bind(name, value);
  if (kind == 1) functor.bind(name, std::int64_t{value});
  if (kind == 2) functor.bind(name, static_cast<float>(value));
  if (kind == 3) functor.bind_output(name, tensor);
  if (kind >= 4) functor.bind(name, tensor);
}

RC_GTEST_PROP(Functor, TheDigestFollowsNamesAndTypesButNotValuesOrOrder, ()) {
  std::map<std::string, std::int64_t> kinds;
  for (auto i = pick(1, 6); i > 0; --i) kinds["f" + text_of("ab")] = pick(0, kFieldKinds);
  Functor forward("name", "source");
  Functor backward = forward;
  for (const auto& [name, kind] : kinds) bind(forward, name, kind, 1);
  std::for_each(kinds.rbegin(), kinds.rend(), [&](const auto& f) { bind(backward, f.first, f.second, 2); });
  RC_ASSERT(forward.digest() == backward.digest());

  const auto& [name, kind] = *rc::gen::elementOf(kinds);
  bind(backward, name, (kind + pick(1, kFieldKinds)) % kFieldKinds, 2);
  RC_ASSERT(backward.fields().size() == kinds.size());
  RC_ASSERT(forward.digest() != backward.digest());
  RC_ASSERT(forward.digest() != Functor(forward).bind("more", 1).digest());
}

RC_GTEST_PROP(Functor, ReadsTheSameHoweverItsFileWasSaved, ()) {
  const std::string source = text_of("a;\n");
  std::string saved = "\xEF\xBB\xBF";
  for (const char c : source) saved += c == '\n' ? "\r\n" : std::string(1, c);
  RC_ASSERT(std::string(Functor("f", saved).source()) == source);
  RC_ASSERT(Functor("f", saved).digest() == Functor("f", source).digest());
  RC_ASSERT(Functor("f", source + " ").digest() != Functor("f", source).digest());
  RC_ASSERT(Functor("g", source).digest() != Functor("f", source).digest());
}

TEST(Functor, OnlyItsSourceIsCode) {
  EXPECT_THAT(refusal([] { Functor("a\"b", ""); }), HasSubstr("functor name"));
  EXPECT_THAT(refusal([] { Functor("f", "").bind("x; int y", 1); }), HasSubstr("C++ identifier"));
  EXPECT_THAT(refusal([] { Functor("f", std::string("a\0b", 3)); }), HasSubstr("UTF-16"));
  EXPECT_THAT(refusal([] { Functor("f", std::string(70'000, ' ')); }), HasSubstr("70000 bytes"));
  EXPECT_THAT(refusal([] { Functor().bind("x", 1); }), HasSubstr("empty functor"));
  EXPECT_THAT(refusal([] { Functor("f", "").bind("x", Tensor()); }), HasSubstr("x is absent"));
  Functor full("f", "");
  for (int i = 0; i < Functor::kMaxFields; ++i) full.bind("x" + std::to_string(i), i);
  EXPECT_EQ(full.bind("x0", 7).fields().front().bits, 7);
  EXPECT_THAT(refusal([&] { full.bind("y", 1); }), HasSubstr("16 fields"));
}

// Masks

using Visible = std::function<bool(int p, int j)>;

bool in_window(int left, int right, int p, int j) {
  return (left < 0 || j >= p - left) && (right < 0 || j <= p + right);
}

std::pair<Mask, Visible> any_mask(int parts) {
  if (parts > 1) {
    const int left = static_cast<int>(pick(1, parts));
    const auto a = any_mask(left);
    const auto b = any_mask(parts - left);
    if (pick(0, 2) == 0)
      return {a.first & b.first, [=](int p, int j) { return a.second(p, j) && b.second(p, j); }};
    return {a.first | b.first, [=](int p, int j) { return a.second(p, j) || b.second(p, j); }};
  }
  const int x = static_cast<int>(pick(-1, 3));
  const int y = static_cast<int>(pick(-1, 3));
  if (pick(0, 3) > 0) return {Mask::window(x, y), [=](int p, int j) { return in_window(x, y, p, j); }};
  return {Mask::chunked(x + 2), [=](int p, int j) { return p / (x + 2) == j / (x + 2); }};
}

bool evaluate(const Mask& mask, int p, int j) {
  std::vector<bool> stack;
  for (const Mask::Node& node : mask.nodes()) {
    using enum Mask::Kind;
    if (node.kind == both || node.kind == either) {
      const bool top = stack.at(stack.size() - 1);
      stack.pop_back();
      stack.at(stack.size() - 1) = node.kind == both ? stack.back() && top : stack.back() || top;
    } else if (node.kind == chunked) {
      stack.push_back(p / node.a == j / node.a);
    } else {
      stack.push_back(node.kind == causal ? j <= p : in_window(node.a, node.b, p, j));
    }
  }
  RC_ASSERT(stack.size() <= 1U);
  return stack.empty() || stack[0];
}

RC_GTEST_PROP(Mask, ItsNodesMeanWhatWasWritten, ()) {
  const auto [mask, visible] = any_mask(static_cast<int>(pick(1, Mask::kMaxParts + 1)));
  for (int p = 0; p < 7; ++p) {
    for (int j = 0; j < 7; ++j) RC_ASSERT(evaluate(mask, p, j) == visible(p, j));
  }
}

TEST(Mask, RefusesWhatNoKernelTakes) {
  EXPECT_THAT(refusal([] { Mask::window(-2, 0); }), HasSubstr("(-2, 0)"));
  EXPECT_THAT(refusal([] { Mask::chunked_causal(0); }), HasSubstr("chunk size is 0"));
  EXPECT_THAT(refusal([] { Mask::custom({}); }), HasSubstr("empty"));
  const Tensor output(address(0), DType::f32, {1});
  EXPECT_THAT(refusal([&] { Mask::custom(Functor("f", "").bind_output("x", output)); }),
              HasSubstr("only reads"));
  const Mask three = Mask::chunked_causal(2) | Mask::causal();
  EXPECT_THAT(refusal([&] { (void)(three & three & Mask::causal()); }), HasSubstr("7 parts"));
}

// Jobs

RC_GTEST_PROP(Parallel, RunsEachJobOnce, ()) {
  std::vector<std::atomic<int>> runs(pick(0, 40));
  parallel_for(
      runs.size(), [&](std::size_t i) { ++runs[i]; }, static_cast<int>(pick(0, 5)));
  RC_ASSERT(std::count(runs.begin(), runs.end(), 1) == std::ssize(runs));
}

TEST(Parallel, AnErrorStopsItAndPassesThrough) {
  std::atomic<int> runs = 0;
  const auto job = [&](std::size_t) { throw std::out_of_range(std::to_string(++runs)); };
  EXPECT_THROW(parallel_for(1000, job, 4), std::out_of_range);
  EXPECT_LE(runs, 4);
}

}  // namespace
}  // namespace hotforge
