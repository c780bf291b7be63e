// Overlap of strided views, against a list of their bytes.
#include "base/overlap.h"

#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <set>

#include "tests/support/host.h"

namespace hotforge {
namespace {

using testing::refusal;

int between(int least, int most) { return *rc::gen::resize(100, rc::gen::inRange(least, most + 1)); }

void* address(std::int64_t offset) { return reinterpret_cast<void*>((std::int64_t{1} << 40) + offset); }

Tensor any_view() {
  Tensor view;
  view.dtype = *rc::gen::element(DType::u8, DType::f16, DType::f32);
  view.data = address(between(0, 30) * size_of(view.dtype));
  view.rank = between(1, Tensor::kMaxRank);
  for (int i = 0; i < view.rank; ++i) {
    view.shape[i] = between(0, 30) == 0 ? 0 : between(1, 3);
    view.strides[i] = between(-12, 30);
  }
  return view;
}

std::multiset<const char*> bytes_of(const Tensor& view) {
  std::vector<const char*> bytes;
  bytes.reserve(size_of(view.dtype));
  for (int i = 0; i < size_of(view.dtype); ++i) bytes.push_back(static_cast<const char*>(view.data) + i);
  for (int i = 0; i < view.rank; ++i) {
    for (const char* byte : std::exchange(bytes, {})) {
      for (int index = 0; index < view.shape[i]; ++index)
        bytes.push_back(byte + index * view.strides[i] * size_of(view.dtype));
    }
  }
  return {bytes.begin(), bytes.end()};
}

RC_GTEST_PROP(Overlap, IsExactForAnyTwoViews, ()) {
  for (int pair = 0; pair < 20; ++pair) {
    const Tensor a = any_view();
    const Tensor b = any_view();
    const std::multiset<const char*> bytes = bytes_of(a);
    RC_ASSERT(overlap(a, b) ==
              std::ranges::any_of(bytes_of(b), [&](auto byte) { return bytes.contains(byte); }));
  }
}

RC_GTEST_PROP(Overlap, IsExactWithinOneView, ()) {
  for (int count = 0; count < 20; ++count) {
    const Tensor view = any_view();
    const std::multiset<const char*> bytes = bytes_of(view);
    RC_ASSERT((refusal([&] { expect_distinct("out", view); }) == "no error") ==
              (std::ranges::adjacent_find(bytes) == bytes.end()));
  }
}

TEST(Overlap, TellsLargeSlicesOfOneBufferApart) {
  // Heads of a buffer of [64, 100000, 80, 128].
  const auto heads = [](int first, int count) {
    return Tensor(address(first * 256), DType::bf16, {64, 100'000, count, 128},
                  {1'024'000'000, 10240, 128, 1});
  };
  EXPECT_FALSE(overlap(heads(0, 32), heads(32, 8)));
  EXPECT_FALSE(overlap(heads(48, 32), heads(0, 48)));
  EXPECT_TRUE(overlap(heads(0, 33), heads(32, 8)));
  EXPECT_FALSE(overlap(heads(0, 80), Tensor()));
}

TEST(Overlap, AnUpdateInPlaceMustBeTheVerySameView) {
  const Tensor out(address(0), DType::f16, {4, 8});
  const std::array<std::string_view, 1> in_place_of{"residual"};
  const Written written("out", out, in_place_of);
  const auto in_place = [&](const Tensor& input) {
    return refusal([&] { written.expect_apart("residual", input); });
  };
  EXPECT_EQ(in_place(Tensor(address(0), DType::f16, {4, 8})), "no error");
  EXPECT_EQ(in_place(Tensor(address(64), DType::f16, {4, 8})), "no error");
  for (const Tensor& input : {Tensor(address(16), DType::f16, {4, 8}), Tensor(address(0), DType::f32, {4, 8}),
                              Tensor(address(0), DType::f16, {4, 8}, {16, 1})}) {
    EXPECT_THAT(in_place(input), ::testing::HasSubstr("shares memory with residual"));
  }
  EXPECT_THAT(refusal([&] { written.expect_apart("a", Tensor(out)); }),
              ::testing::HasSubstr("shares memory with a"));
}

}  // namespace
}  // namespace hotforge
