// The device code that the host can run: decoding, shared-memory layouts and the warp family's lanes.
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <cmath>
#include <set>

#include "ops/fp4_gemv/operation.h"
#include "templates/fp4_gemv/common/epilogue.cuh"
#include "templates/fp4_gemv/mma/layout.cuh"
#include "templates/fp4_gemv/warp/warp.cuh"
#include "tests/fp4_gemv/harness/instance.h"

namespace hotforge::gemv {
namespace {

using namespace mma;
using warp::lane_sums;

using testing::GemvInstance;

template <class T>
class Decode : public ::testing::Test {};
using Elements = ::testing::Types<BFloat16, Half>;
TYPED_TEST_SUITE(Decode, Elements);

template <class T>
double decoded(u32 codes, u32 scale_bytes, int half, int i) {
  u32 pairs[4];
  decode_word<T>(codes, broadcast(decode_scales<T>(scale_bytes), half), pairs);
  return double{half_of<T>(pairs[i % 4], i / 4)} * kDecodeFactor;
}

TYPED_TEST(Decode, EveryCodeAndScaleIsExactInEveryPlace) {
  for (u32 scale = 0; scale < 256; ++scale) {
    for (u32 code = 0; code < 16; ++code) {
      const double expected =
          testing::code_value(static_cast<int>(code)) * testing::scale_value(static_cast<int>(scale));
      for (int i = 0; i < 8; ++i) {
        // Every other bit is set, so that one that strays shows.
        const int half = i % 2;
        const double actual =
            decoded<TypeParam>(~((~code & 15) << 4 * i), ~((~scale & 255) << 16 * half), half, i);
        ASSERT_TRUE(actual == expected || (std::isnan(actual) && std::isnan(expected)))
            << "code " << code << ", scale " << scale << ", place " << i << " gives " << actual;
      }
    }
  }
}

RC_GTEST_PROP(Decode16, WeightsMeetTheirOwnActivations, (u32 codes)) {
  const Octet x = in_decoded_order({{0x10000, 0x30002, 0x50004, 0x70006}});
  for (int i = 0; i < 8; ++i) {
    const u32 k = x.pairs[i % 4] >> i / 4 * 16 & 0xFFFF;
    const double expected = testing::code_value(static_cast<int>(codes >> 4 * k & 15));
    RC_ASSERT(decoded<BFloat16>(codes, 0x38, 0, i) == expected);
    RC_ASSERT(decoded<Half>(codes, 0x38, 0, i) == expected);
  }
}

// Whether the first `rows` x `columns` places of `size` bytes fill [first, first + their total) exactly.
bool fills(int (*offset)(int, int), int rows, int columns, int size, int first) {
  std::set<int> seen;
  for (int i = 0; i < rows * columns; ++i) seen.insert(offset(i / columns, i % columns));
  return std::ssize(seen) == std::ptrdiff_t{rows} * columns && *seen.begin() == first &&
         *seen.rbegin() == first + (rows * columns - 1) * size;
}

TEST(MmaLayout, EveryByteHasOnePlace) {
  EXPECT_TRUE(fills(code_offset, kTileRows, kSlabCodeBytes, 1, 0));
  EXPECT_TRUE(fills(scale_offset, kTileRows, kSlabScaleBytes, 1, kTileRows * kSlabCodeBytes));
  for (const int tokens : {1, 2, 4, 8, 16}) {
    EXPECT_TRUE(fills(activation_offset, tokens, 2 * kSlab, 1, 0)) << tokens;
    EXPECT_TRUE(fills(sum_offset, tokens, kTileRows, 4, 0)) << tokens;
  }
}

RC_GTEST_PROP(MmaOffsets, RepeatAfterThePeriod, ()) {
  const int row = *rc::gen::inRange(0, kTileRows - kPeriod);
  const int byte = *rc::gen::inRange(0, kSlabCodeBytes);
  RC_ASSERT(code_offset(row + kPeriod, byte) == code_offset(row, byte) + kPeriod * kSlabCodeBytes);
  RC_ASSERT(activation_offset(row + kPeriod, 4 * byte) ==
            activation_offset(row, 4 * byte) + kPeriod * 2 * kSlab);
}

RC_GTEST_PROP(MmaOffsets, SumsStayOffOtherWarpsData, (bool held)) {
  const Layout layout{1 << *rc::gen::inRange(0, 5),
                      *rc::gen::inRange(1, 33),
                      *rc::gen::inRange(1, 9),
                      *rc::gen::inRange(1, 9),
                      held,
                      *rc::gen::inRange(1, kMaxBatch + 1)};
  const int warp = *rc::gen::inRange(0, layout.warps);
  RC_ASSERT(layout.sums(warp) >= layout.activations(held ? warp : layout.warps));
  RC_ASSERT(layout.sums(warp, layout.batch) <= layout.sums(warp + 1));
  RC_ASSERT(layout.activations(layout.warps) <= layout.total());
}

// Shared memory serves 128 bytes at once: so many lanes must each have banks of their own.
bool free_of_conflicts(int bytes, const std::function<int(int g, int t)>& offset) {
  std::set<std::pair<int, int>> banks;
  for (int lane = 0; lane < 32; ++lane)
    banks.emplace(lane * bytes / 128, offset(lane / 4, lane % 4) % 128 / bytes);
  return banks.size() == 32;
}

TEST(MmaLayout, FragmentsHaveNoBankConflicts) {
  for (int i = 0; i < 4; ++i)
    EXPECT_TRUE(free_of_conflicts(8, [=](int g, int t) { return code_offset(g, 32 * i + 8 * t); }));
  for (int i = 0; i < 2; ++i) {
    EXPECT_TRUE(free_of_conflicts(16, [=](int g, int t) { return activation_offset(g, 32 * t + 16 * i); }));
    EXPECT_TRUE(free_of_conflicts(8, [=](int g, int t) { return sum_offset(2 * t + i, g); }));
  }
}

// Runs the warp family's lanes one after another.
template <class T, int kK, bool kAligned, int kTokens, class Epilogue = Chain<float>>
std::string on_host(GemvInstance& instance) {
  const Params p = params_of(instance.args);
  for (int n = 0; n < instance.args.packed.shape[0]; ++n) {
    for (int first = 0; first < p.end_token; first += kTokens) {
      float sums[kTokens] = {};
      for (int lane = 0; lane < 32; ++lane) lane_sums<T, kK, kAligned>(p, first, n, lane, sums);
      for (int i = 0; i < least(kTokens, p.end_token - first); ++i)
        Epilogue::finish(p, first + i, n, sums[i] * kDecodeFactor * Epilogue::scale(p, n));
    }
  }
  return instance.check();
}

TEST(WarpLanes, MatchTheReference) {
  GemvInstance exact({.n = 5, .k = 4624, .exact = true});
  EXPECT_EQ((on_host<BFloat16, 4624, true, 1>(exact)), "");
  GemvInstance unaligned({.m = 6, .n = 7, .k = 704, .dtype = DType::f16, .padding = 1});
  EXPECT_EQ((on_host<Half, 704, false, 4>(unaligned)), "");
  GemvInstance every(testing::kEveryCodeAndScale);
  set_every_code_and_scale(every);
  EXPECT_EQ((on_host<BFloat16, 16, true, 16>(every)), "");
}

TEST(WarpLanes, FinishWithTheGlobalScaleBiasAndSilu) {
  GemvInstance instance({.m = 2, .n = 30, .k = 48, .out_dtype = DType::bf16});
  instance.args.global_scale = instance.vector(DType::f32, 30);
  instance.args.multiplier = 0.1F;
  instance.args.bias = instance.vector(DType::f16, 30);
  instance.args.silu = true;
  EXPECT_EQ((on_host<BFloat16, 48, true, 2, Chain<BFloat16, Bias<Half>, Silu>>(instance)), "");
  EXPECT_NE((on_host<BFloat16, 48, true, 2, Chain<BFloat16, Silu, Bias<Half>>>(instance)), "");
}

}  // namespace
}  // namespace hotforge::gemv
