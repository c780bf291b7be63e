// The kernels' index maths, run on the host against brute force.
#include <numeric>
#include <set>

#include "templates/attention/common/balance.cuh"
#include "templates/attention/common/fragment.cuh"
#include "templates/attention/sm80/layout.cuh"
#include "templates/attention/sm90/layout.cuh"
#include "tests/attention/draw.h"

namespace hotforge::testing {
namespace {

using namespace attention;

// False if the index names no work.
bool locate(const AttentionParams& p, Schedule schedule, Tiling tiling, int heads, u32 index,
            TileCoord& place) {
  const BatchSpan span = batch_span_at(p, tiling, index / (heads / tiling.heads));
  if (span.blocks != 0) place = place_in(span, schedule.section, tiling, heads, index);
  return span.blocks != 0;
}

RC_GTEST_PROP(AttentionSchedule, NamesEachQueryOfEachHeadOnce, ()) {
  const bool ragged = between(0, 1) == 1;
  const Tiling tiling{between(1, 9), between(1, 3), 16};
  const int heads = tiling.heads * between(1, 4);
  std::vector<u32> lengths(between(1, 7));
  for (u32& length : lengths) length = between(0, 1) * between(0, 30);
  // The first sequence need not start at row 0, nor the last end with the tensor.
  std::vector<u32> offsets{static_cast<u32>(between(0, 12))};
  for (const u32 length : lengths) offsets.push_back(offsets.back() + length);

  AttentionParams p{};
  p.batch = static_cast<int>(lengths.size());
  p.q_rows = ragged ? static_cast<int>(offsets.back()) + between(0, 12) : 30;
  p.q_offsets = ragged ? offsets.data() : nullptr;
  p.q_lengths = ragged ? nullptr : lengths.data();
  const Schedule schedule{
      static_cast<u32>(schedule_length(ragged, p.batch, p.q_rows, tiling.tokens) * heads / tiling.heads),
      static_cast<u32>(between(1, 12))};

  std::set<std::array<int, 3>> rows;
  for (u32 index = 0; index < schedule.work_tiles; ++index) {
    TileCoord place{};
    if (!locate(p, schedule, tiling, heads, index, place)) continue;
    RC_ASSERT(place.batch < p.batch && place.head + tiling.heads <= heads);
    const WorkTile item = make_work_tile<Causal>(p, tiling, place);
    for (int row = 0; item.key_tiles > 0 && row < item.queries * tiling.heads; ++row) {
      const int query = item.query + row / tiling.heads;
      RC_ASSERT(query >= 0 && query < static_cast<int>(lengths[item.batch]));
      RC_ASSERT(item.q_row - item.query == (ragged ? static_cast<int>(offsets[item.batch]) : 0));
      RC_ASSERT(rows.insert({item.batch, item.head + row % tiling.heads, query}).second);
    }
  }
  RC_ASSERT(rows.size() == std::size_t{offsets.back() - offsets.front()} * heads);
}

TEST(AttentionSchedule, TakesASectionsLongestTilesFirst) {
  AttentionParams p{};
  p.batch = 1;
  p.q_rows = 24;
  std::string order;
  for (u32 index = 0; index < 15; ++index) {
    TileCoord place{};
    ASSERT_TRUE(locate(p, {15, 2}, {8, 1, 16}, 5, index, place));
    order += std::to_string(place.head) + ":" + std::to_string(place.block) + " ";
  }
  // The odd head joins the last section.
  EXPECT_EQ(order, "0:2 1:2 0:1 1:1 0:0 1:0 2:2 3:2 4:2 2:1 3:1 4:1 2:0 3:0 4:0 ");
}

RC_GTEST_PROP(AttentionSchedule, PersistentBlocksStrideOverEachIndexOnce, ()) {
  const u32 items = between(1, 200);
  const u32 blocks = between(1, static_cast<int>(items));
  std::vector<int> visits(items);
  for (u32 block = 0; block < blocks; ++block) {
    for (u32 round = 0; strided_index(block, blocks, round) < items; ++round)
      ++visits[strided_index(block, blocks, round)];
  }
  RC_ASSERT(visits == std::vector(items, 1));
}

RC_GTEST_PROP(AttentionBalance, ALimitCountsPartsAsDivisionWould, ()) {
  const int tiles = between(1, 1 << between(1, 24));
  const int length = between(0, kMaxParts) * tiles + between(-1, 1) * between(0, tiles - 1);
  RC_PRE(length > 0);
  // The GPU's reciprocal may be off in its last place.
  const float inverse = std::nextafter(1.0F / static_cast<float>(tiles), static_cast<float>(between(0, 2)));
  RC_ASSERT((Limit{tiles, inverse}.ceiling(length)) == ceil_div<u32>(length, tiles));
}

RC_GTEST_PROP(AttentionBalance, ABriefSurvivesItsWordOrSaysThatItDoesNot, ()) {
  const Brief brief{static_cast<u32>(between(0, 1)), static_cast<u32>(between(0, 1 << between(1, 14))),
                    between(0, 1 << between(1, 21))};
  const Brief back = Brief::of(brief.word());
  const bool same = back.queue == brief.queue && back.blocks == brief.blocks && back.longest == brief.longest;
  RC_ASSERT(same || brief.word() == Brief::kTooLarge);
  RC_ASSERT(brief.word() != Brief::kTooLarge || brief.blocks >= 4095U || brief.longest >= 1 << 19);
}

RC_GTEST_PROP(AttentionSchedule, AWorkTilesPartsTakeEachTileOnceAndKnowTheirCount, ()) {
  const Tiling tiling{8, 1, 16};
  const WorkTile whole{.key_tiles = between(1, 40), .origin = between(0, 100)};
  const u32 parts = between(1, 50);
  int next = whole.origin;
  std::vector<u32> counts;
  const int longest = between(0, 60);
  for (u32 index = 0; index < parts; ++index) {
    WorkTile part = whole;
    cut(part, tiling, 7, index, parts, longest);
    if (part.key_tiles == 0) continue;
    RC_ASSERT(part.origin == next && part.first_slot == 7U && part.part == counts.size());
    next += part.key_tiles * tiling.bn;
    counts.push_back(part.parts);
  }
  RC_ASSERT(next == whole.origin + whole.key_tiles * tiling.bn);
  RC_ASSERT(counts == std::vector<u32>(counts.size(), counts.size()));
}

template <int kPage>
void check_pages() {
  constexpr int kWidth = 5;
  constexpr int kStride = 7;
  std::vector<u32> table(2 * kStride);
  std::iota(table.rbegin(), table.rend(), 100);
  AttentionParams p{};
  p.page_table = table.data();
  p.page_table_stride = kStride;
  p.kv_slots = 200;
  int key = 0;
  for (int page = 0; page < kWidth; ++page) {
    for (int row = 0; row < kPage; ++row) {
      const KeyPlace place = place_of<kPage>(p, 1, 0, key++);
      ASSERT_EQ(std::pair(place.outer, place.row), std::pair(static_cast<int>(table[kStride + page]), row));
    }
  }
}

TEST(AttentionAddressing, KeysFollowThePageTable) {
  check_pages<1>();
  check_pages<3>();
  check_pages<16>();
  check_pages<528>();
}

TEST(AttentionAddressing, OffsetsPassThirtyTwoBits) {
  char base = 0;
  const Strided pool{&base, 16 * 8 * 256, 8 * 256, 256};
  EXPECT_EQ(bit_cast<u64>(pool.at(131079, 15, 7)) - bit_cast<u64>(&base), u64{131080} * 16 * 8 * 256 - 256);
}

RC_GTEST_PROP(AttentionAddressing, WrongLengthsAndTablesStayInsideTheirTensors, ()) {
  std::array<u32, 12> words{};
  for (u32& word : words) word = between(0, 1) == 0 ? *rc::gen::arbitrary<u32>() : between(-50, 50);
  const auto maybe = [&](int index) { return between(0, 1) == 0 ? nullptr : &words[index]; };
  AttentionParams p{};
  p.q_offsets = maybe(0);
  p.q_lengths = maybe(2);
  p.kv_offsets = maybe(3);
  p.kv_lengths = maybe(5);
  p.new_key_offsets = maybe(6);
  p.slot_table = maybe(8);
  p.page_table = &words[9];
  p.lengths_exclude_new = between(0, 1) == 1;
  p.q_rows = between(0, 40);
  p.kv_rows = between(0, 40);
  p.kv_slots = between(1, 5);
  const Sequence s = sequence_of(p, 0);
  RC_ASSERT(s.queries >= 0 && s.q_row >= 0 && s.q_row + s.queries <= p.q_rows);
  RC_ASSERT(s.keys >= 0 && s.kv_row >= 0 && s.kv_row + s.keys <= p.kv_rows);
  RC_ASSERT(s.kv_slot >= 0 && s.kv_slot < p.kv_slots);
  const KeyPlace place = place_of<16>(p, 0, 0, between(0, 47));
  RC_ASSERT(place.outer >= 0 && place.outer < p.kv_slots);
}

TEST(AttentionSwizzle, IsTheHardwaresPermutationOfAddressBits) {
  for (const int width : {32, 64, 128}) {
    const SwizzledTile tile{24, width};
    for (u32 row = 0; row < 24; ++row) {
      for (u32 chunk = 0; chunk < 16; ++chunk) {
        // TMA and wgmma XOR the bits from 7 up into those from 4 up.
        const u32 plain = chunk * 16 / width * 24 * width + row * width + chunk * 16 % width;
        ASSERT_EQ(tile.offset(row, chunk), plain ^ (plain >> 3 & (width - 16))) << width;
      }
    }
  }
}

TEST(AttentionSwizzle, DescriptorsHoldTheDocumentedFields) {
  EXPECT_EQ((SwizzledTile{128, 128}.k_major(0x400, 5)), 0x40000040'00000000U + (0x400 + 16384 + 32) / 16);
  EXPECT_EQ((SwizzledTile{128, 64}.k_major(0x400, 5)), 0x80000020'00000000U + (0x400 + 2 * 8192 + 32) / 16);
  EXPECT_EQ((SwizzledTile{128, 32}.k_major(0x400, 5)), 0xC0000010'00000000U + (0x400 + 5 * 4096) / 16);
  EXPECT_EQ((SwizzledTile{128, 128}.mn_major(0x400, 3)), 0x40000040'04000000U + (0x400 + 3 * 2048) / 16);
}

TEST(AttentionSwizzle, Fa2TilesHoldEveryChunkAndServeLdmatrixWithoutConflicts) {
  for (int depth = 8; depth <= 256; depth += 8) {
    const fa2::SharedTile tile{16, depth};
    const SwizzledTile swizzle = tile.swizzle();
    std::set<u32> places;
    for (int chunk = 0; chunk < 2 * tile.steps(); ++chunk) {
      std::set<u32> banks;
      for (int row = 0; row < 16; ++row) {
        const u32 place = swizzle.offset(row, chunk);
        ASSERT_TRUE(places.insert(place).second && place + 16 <= static_cast<u32>(tile.bytes())) << depth;
        if (row < 8) banks.insert(place / 16 % 8);
        // Products step from the first two chunks, and copies from the first eight.
        for (const int first : {2, 8}) {
          ASSERT_EQ(tile.moved(swizzle.offset(row % 8, chunk % first), row / 8 * 8, chunk / first * first),
                    place)
              << depth;
        }
      }
      ASSERT_EQ(banks.size(), 8) << depth;
    }
  }
}

RC_GTEST_PROP(AttentionFragment, KeepsJustTheKeysInRange, ()) {
  constexpr int kCount = 88;
  const int first_key = between(0, 300);
  const int lane = between(0, 3);
  const int row = between(0, 1);
  const Range keys{between(0, 500), between(-20, 600)};
  float scores[kCount];
  float above[kCount];
  for (int i = 0; i < kCount; ++i) scores[i] = above[i] = NAN;
  keep_range<true>(scores, row, first_key + 2 * lane, keys);
  keep_range<false>(above, row, first_key + 2 * lane, keys);
  for (int i = 0; i < kCount; ++i) {
    // The accumulator layout, as PTX defines it.
    const int key = first_key + 8 * (i / 4) + 2 * lane + i % 2;
    const bool mine = i / 2 % 2 == row;
    RC_ASSERT((scores[i] == -kInfinity) == (mine && !keys.holds(key)));
    RC_ASSERT((above[i] == -kInfinity) == (mine && key >= keys.end));
  }
}

RC_GTEST_PROP(AttentionClip, ABoxTouchesJustItsKeptRowsAtTheirAddresses, ()) {
  const int box = between(1, 256);
  const i64 stride = i64{16} << between(0, 24);
  const i64 offset = i64{16} * between(0, 1000) << between(0, 30);
  // It cuts the box's start, or its end, or leaves nothing.
  const int cut = between(0, box + 5);
  const Range kept = std::array{Range{cut, std::max(cut, box) + between(0, 9)},
                                Range{-between(0, 9), cut - 3}}[between(0, 1)];
  const fa3::Clip clip = fa3::clip(box, offset, stride, kept);
  RC_ASSERT(clip.low >= 0 && clip.low < 1 << fa3::kClipBits && clip.high >= 0 &&
            clip.high < 1 << fa3::kClipBits);
  for (int row = 0; row < box; ++row) {
    // As TMA does it, with addresses modulo 2^64.
    const int coordinate = clip.window + row;
    RC_ASSERT((coordinate >= 0 && coordinate < box) == kept.holds(row));
    const u64 address = coordinate * stride + u64{16} * clip.low + (u64{16} << fa3::kClipBits) * clip.high;
    RC_ASSERT(address == static_cast<u64>(offset + row * stride));
  }
}

}  // namespace
}  // namespace hotforge::testing
