// The GEMM families' schedule and decoding, on the host.
#include "ops/fp4_gemv/gemm.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <cmath>
#include <map>
#include <set>

#include "templates/fp4_gemv/common/decode.cuh"
#include "tests/fp4_gemv/harness/instance.h"

namespace hotforge::gemv::gemm {
namespace {

int between(int least, int most) { return *rc::gen::resize(100, rc::gen::inRange(least, most + 1)); }

Tiling any_tiling() {
  return {
      .stage = {*rc::gen::element(32, 64, 256), *rc::gen::element(64, 128, 192), *rc::gen::element(64, 256)},
      .cluster = between(1, 2),
      .workers = *rc::gen::element(1, 7, 66, 132, 264),
      .widths = 2,
      .width_step = 8,
      .band = between(1, 9),
      .splits = *rc::gen::element(0, 0, 1, 2, 5, kMaxSplits),
      .products = 2048,
      .weights = 20};
}

RC_GTEST_PROP(GemmSchedule, EachStepOfEachTileIsTakenOnceAndPartsMeetInOrder, ()) {
  const Tiling tiling = any_tiling();
  const int m = between(1, 1500);
  const int n = between(1, 9000);
  const int k = 16 * between(1, 600);
  const Schedule s = schedule_for(tiling, m, n, k).schedule;
  RC_ASSERT(s.workers <= tiling.workers);
  RC_ASSERT(s.token_tiles * s.width >= m);
  RC_ASSERT(s.row_tiles * tiling.stage.rows * tiling.cluster >= n);
  RC_ASSERT(s.steps * tiling.stage.depth >= k);

  const std::size_t slot_bytes = sizeof(float) * tiling.cluster * tiling.stage.rows * tiling.stage.tokens;
  std::map<std::pair<int, int>, std::vector<Segment>> by_place;
  std::set<int> slots;
  for (int worker = 0; worker < s.workers; ++worker) {
    for (Walk walk(s, worker); !walk.done(s);) {
      const Segment segment = walk.next(s);
      const auto [row, token] = s.place(segment.tile);
      RC_ASSERT(row < s.row_tiles && token < s.token_tiles);
      by_place[{row, token}].push_back(segment);
      if (segment.parts == 1) continue;
      const int slot = segment.first_slot + segment.part;
      RC_ASSERT(slots.insert(slot).second);
      RC_ASSERT(kCounterBytes + (slot + 1) * slot_bytes <= workspace_bytes(tiling));
      RC_ASSERT(segment.tile < 2 * tiling.workers);
    }
  }
  RC_ASSERT(std::ssize(by_place) == s.tiles());
  for (const auto& [place, segments] : by_place) {
    int step = 0;
    for (int part = 0; const Segment& segment : segments) {
      RC_ASSERT(segment.first_step == step && segment.end_step > step);
      RC_ASSERT(segment.part == part++);
      RC_ASSERT(segment.parts == std::ssize(segments));
      step = segment.end_step;
    }
    RC_ASSERT(step == s.steps);
  }
}

TEST(GemmSchedule, ANarrowLayerFillsTheGpu) {
  const Tiling tiling{.stage = {64, 128, 256}, .workers = 132, .products = 2048, .weights = 17};
  EXPECT_GE(schedule_for(tiling, 64, 5120, 25600).schedule.workers, 120);
}

TEST(GemmSchedule, AFewTilesLeftOverAreSharedWithAWholeWave) {
  const Tiling tiling{.stage = {256, 128, 128}, .workers = 132, .products = 2048, .weights = 17};
  EXPECT_EQ(schedule_for(tiling, 256, 140 * 128, 4096).schedule.shared_tiles, 140);
  EXPECT_EQ(schedule_for(tiling, 256, 260 * 128, 4096).schedule.shared_tiles, 0);
}

TEST(GemmSchedule, TilesNarrowToDivideTheTokens) {
  const Tiling tiling{.stage = {256, 128, 128},
                      .workers = 132,
                      .widths = 4,
                      .width_step = 32,
                      .products = 2048,
                      .weights = 17};
  EXPECT_EQ(schedule_for(tiling, 570, 132 * 128, 4096).schedule.width, 192);
}

template <class T>
void expect_exact_bytes() {
  for (int i = 0; i < 256 * 256; ++i) {
    const u32 scale = i / 256;
    const int byte = i % 256;
    const int place = i % 7 % 4;
    // Every other bit is set, so that one that strays shows.
    const auto word = [&](int value) { return ~(static_cast<u32>(~value & 255) << 8 * place); };
    u32 pairs[2];
    decode_bytes<T>({word(byte), word(255 - byte)}, picks_for(place), broadcast(decode_scales<T>(scale), 0),
                    pairs[0], pairs[1]);
    for (int j = 0; j < 4; ++j) {
      const int code = (j < 2 ? byte : 255 - byte) >> j % 2 * 4 & 15;
      const double expected = testing::code_value(code) * testing::scale_value(static_cast<int>(scale));
      const double actual = double{half_of<T>(pairs[j / 2], j % 2)} * kDecodeFactor;
      ASSERT_TRUE(actual == expected || (std::isnan(actual) && std::isnan(expected)))
          << "byte " << byte << ", scale " << scale << ", weight " << j << " gives " << actual;
    }
  }
}

TEST(GemmDecode, EveryByteAndScaleIsExactAndInOrder) {
  expect_exact_bytes<BFloat16>();
  expect_exact_bytes<Half>();
}

// StripDecoder finds its other row and chunks by XOR, and later strips by addition.
RC_GTEST_PROP(GemmDecode, TheSwizzleIsLinear, ()) {
  const SwizzledTile codes = Stage{64, 256, *rc::gen::element(64, 128, 256)}.codes();
  const int row = 2 * between(0, 100);
  const int chunk = between(0, codes.width / 16 - 1);
  const int below = between(0, 1);
  RC_ASSERT(codes.offset(row + below + kStripRows, chunk) ==
            (codes.offset(row, 0) ^ codes.offset(below, chunk)) + codes.offset(kStripRows, 0));
}

}  // namespace
}  // namespace hotforge::gemv::gemm
