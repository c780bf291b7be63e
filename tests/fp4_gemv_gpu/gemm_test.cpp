// fp4_gemv at many rows.
#include <random>

#include "tests/fp4_gemv_gpu/fixture.h"

namespace hotforge::testing {
namespace {

class Fp4GemmSmoke : public GemvTest {};
class Fp4Gemm : public GemvTest {};

TEST_F(Fp4GemmSmoke, UnevenTilesAreRight) {
  for (const std::string& family : gemm_families()) {
    with_pins({.m = 301, .n = 777, .k = 1344, .out_dtype = DType::bf16, .padding = 16}, "family=" + family);
    with_pins({.m = 45, .n = 130, .k = 4112, .dtype = DType::f16}, "family=" + family);
  }
}

TEST_F(Fp4Gemm, EveryCandidateIsRightOnUnevenShapes) {
  std::mt19937 random(1);
  const auto up_to = [&](int most) { return static_cast<int>(1 + random() % most); };
  for (const int most : {32, 64, 128, 256, 512, 2048}) {
    const GemvCase c{.m = most / 2 + up_to(most / 2),
                     .n = up_to(600000 / most),
                     .k = 16 * up_to(100),
                     .dtype = most % 3 == 1 ? DType::f16 : DType::bf16,
                     .out_dtype = most % 3 == 1 ? DType::f16 : DType::f32};
    on_each_candidate(c);
    with_pins(c, "family=tiled");
  }
}

TEST_F(Fp4Gemm, EveryWgmmaSettingIsRight) {
  if (current_gpu().arch != 90) GTEST_SKIP() << "needs SM90";
  for (const char* pins : {"bm=16 bn=64", "bm=32 bn=256", "bm=64 bn=192 panels=4", "bm=64 bn=256",
                           "bm=128 bn=192", "bm=192 bn=192", "bm=256 bk=64 panels=1", "bm=256 cluster=2",
                           "bm=32 cluster=2 splits=4", "stages=2 band=1", "splits=64"}) {
    // Whole waves and left-over tiles; then few tiles, which are cut.
    with_pins({.m = 290, .n = 9100, .k = 512, .exact = true}, fmt::format("family=wgmma {}", pins));
    with_pins({.m = 70, .n = 300, .k = 8192 + 32, .exact = true}, fmt::format("family=wgmma {}", pins));
  }
}

TEST_F(Fp4GemmSmoke, AWaveAndAFewTilesAreSharedRightly) {
  const GemvCase c{.m = 30, .n = 64 * (current_gpu().sms + 5) + 7, .k = 2048, .exact = true};
  for (const std::string& family : gemm_families()) with_pins(c, "bm=32 bn=64 family=" + family);
  if (current_gpu().arch == 90) with_pins(c, "bm=32 bn=64 family=wgmma cluster=2");
}

TEST_F(Fp4Gemm, EveryWidthIsRight) {
  if (current_gpu().arch != 90) GTEST_SKIP() << "needs SM90";
  for (const int m : {150, 190, 220, 250}) {
    for (const int cluster : {1, 2})
      with_pins({.m = m, .n = 17000, .k = 128, .exact = true},
                fmt::format("bm=256 bn=128 cluster={}", cluster));
  }
}

TEST_F(Fp4Gemm, EveryTiledSettingIsRight) {
  const char* const deep = has_large_shared_memory() ? "bm=96 bk=256 stages=2" : "bm=32 bk=256 stages=2";
  for (const char* pins :
       {"bm=16 bn=64", "bm=48 warp_rows=16", deep, "bm=128 bk=64", "blocks=2 band=1", "splits=64"}) {
    with_pins({.m = 290, .n = 9100, .k = 512, .exact = true}, fmt::format("family=tiled {}", pins));
    with_pins({.m = 70, .n = 300, .k = 8192 + 32, .exact = true}, fmt::format("family=tiled {}", pins));
  }
}

TEST_F(Fp4Gemm, NaNStaysInItsOwnRowOrColumn) {
  on_each_ending({.m = 40, .n = 140, .k = 528}, [](GemvInstance& instance) {
    write(instance.args.a, 33 * 528 + 527, std::nan(""));
    GemvInstance::byte(instance.args.scales, 17, 32) = 0xFF;
  });
}

TEST_F(Fp4Gemm, RerunsGiveTheSameBits) {
  for (const std::string& family : gemm_families()) {
    jobs_.emplace_back([=](Stream stream) -> std::string {
      GemvInstance instance({.m = 100, .n = 1500, .k = 16384});
      std::vector<double> first;
      for (int run = 0; run < 10; ++run) {
        instance.run(Config(fmt::format("family={} splits=20", family)), stream);
        std::vector<double> now(std::size_t{100} * 1500);
        for (int i = 0; i < std::ssize(now); ++i) now[i] = instance.out(i / 1500, i % 1500);
        if (run == 0) first = now;
        if (now != first) return fmt::format("run {} of {} differs from the first", run, family);
      }
      return instance.check();
    });
  }
}

}  // namespace
}  // namespace hotforge::testing
