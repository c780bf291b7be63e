// The driver layer over the fake driver. That also shows that the fake enforces what other tests count on.
#include <gmock/gmock.h>

#include <thread>

#include "base/hash.h"
#include "driver/buffer.h"
#include "driver/context.h"
#include "driver/stream.h"
#include "driver/tensor_map.h"
#include "jit/compiler.h"
#include "tests/fake_driver/fake_driver.h"
#include "tests/support/host.h"

namespace hotforge::driver {
namespace {

using ::testing::AllOf;
using testing::error_of;
using ::testing::HasSubstr;
using testing::refusal;
using testing::Variable;

// Aligned as a tensor map is, which puts padding before it in a kernel's parameters.
struct alignas(128) Pair {
  int a;
  int b;
};

std::string cubin(const char* target = "sm_90a") {
  const jit::Source source{
      "k", "struct alignas(128) Pair { int a, b; };\nextern \"C\" __global__ void k(Pair) {}"};
  return jit::Compiler(std::vector<jit::Header>()).compile(source, {target}).cubin;
}

class Driver : public ::testing::Test {
 protected:
  Driver() { fake::reset(); }

  const ContextScope scope{Context::for_device(0)};
  const Pair pair{3, 4};
};

// The driver starts once, so these run in a program started afresh.
void expect_fault(const char* variable, const char* value, const char* pattern) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(
      {
        setenv(variable, value, 1);
        std::fputs(error_of(ErrorKind::unavailable, [] { Context::current(); }).c_str(), stderr);
        std::_Exit(device_count());
      },
      ::testing::ExitedWithCode(0), pattern);
}

TEST(DriverStart, AnOldDriverNamesBothVersions) {
  expect_fault("FAKE_CUDA_VERSION", "11080", "supports CUDA 11.8.*12.0 or later");
}

TEST(DriverStart, WithoutAGpuSaysWhatToCheck) {
  expect_fault("FAKE_CUDA_GPUS", "", "CUDA_ERROR_NO_DEVICE.*CUDA_VISIBLE_DEVICES");
}

TEST_F(Driver, DescribesDevices) {
  EXPECT_EQ(status().version, "13.0");
  EXPECT_EQ(device_count(), 2);
  const Gpu gpu = describe_device(1);
  const Gpu& h100 = known_gpu("h100");
  EXPECT_EQ(std::tie(gpu.model, gpu.arch, gpu.sms, gpu.shared_bytes),
            std::tie(h100.model, h100.arch, h100.sms, h100.shared_bytes));
  for (const int device : {-1, 2}) {
    EXPECT_THAT(refusal([&] { Context::for_device(device); }), HasSubstr("sees 2 GPUs"));
  }
}

TEST_F(Driver, AScopeEntersAContextAndLeavesIt) {
  {
    const ContextScope other(Context::for_device(1));
    EXPECT_EQ(Context::current().device, 1);
    const Buffer buffer(100);
    EXPECT_EQ(device_of("x", buffer.data() + 99), 1);
    std::thread([&] { EXPECT_EQ(&Context::current(), &Context::for_device(0)); }).join();
  }
  EXPECT_EQ(Context::current().device, 0);
  EXPECT_THAT(refusal([&] { device_of("q", &pair); }), AllOf(HasSubstr("q "), HasSubstr("not GPU memory")));
}

TEST_F(Driver, BuffersMoveDataAndAreFreed) {
  const std::size_t before = free_memory();
  {
    Buffer first(8);
    const Buffer second(8);
    upload(first.data(), "abcdefgh", 8);
    const Buffer moved = std::move(first);
    driver::copy(second.data(), moved.data(), 8);
    driver::fill(second.data() + 2, '-', 3);
    std::string text(8, ' ');
    download(text.data(), second.data(), 8);
    EXPECT_EQ(text, "ab---fgh");
    EXPECT_EQ(free_memory(), before - 16);
  }
  EXPECT_EQ(free_memory(), before);
  const Variable small("FAKE_CUDA_MEMORY", "5242880");
  EXPECT_THAT(error_of(ErrorKind::out_of_memory, [] { const Buffer buffer(7 << 20); }),
              HasSubstr("has 5 MiB free, too little for 7 MiB"));
}

TEST_F(Driver, LaunchesCarryTheirGridAndParameters) {
  const std::string image = cubin();
  const Module module(image);
  const Kernel kernel = module.kernel("k", 100'000);
  const OwnedStream stream;
  kernel.launch({{5, 6, 7}, 96}, stream.get(), &pair);
  kernel.launch({.blocks = {8, 1, 1}, .cluster = 2, .programmatic = true}, nullptr, &pair);

  const std::vector<fake::Launch> launches = fake::record().launches;
  ASSERT_EQ(launches.size(), 2);
  EXPECT_EQ(launches[0].cubin, hash128(image));
  EXPECT_EQ(launches[0].stream, stream.get());
  EXPECT_THAT(launches[0].grid.blocks, ::testing::ElementsAre(5, 6, 7));
  EXPECT_EQ(launches[0].grid.threads, 96);
  EXPECT_EQ(launches[0].shared_bytes, 100'000);
  EXPECT_EQ(launches[0].params.at(0).size(), sizeof pair);
  EXPECT_EQ(launches[0].params_as<Pair>().b, 4);
  EXPECT_FALSE(launches[0].grid.programmatic);
  EXPECT_EQ(launches[1].grid.cluster, 2);
  EXPECT_TRUE(launches[1].grid.programmatic);
  EXPECT_EQ(kernel.blocks_per_sm(128), 2);
}

TEST_F(Driver, ErrorsGiveTheValuesThatWereRefused) {
  const Module module(cubin());
  const auto message = [](const std::function<void()>& call) { return error_of(ErrorKind::cuda, call); };
  EXPECT_THAT(message([&] { (void)module.kernel("absent"); }), HasSubstr("absent"));
  EXPECT_THAT(message([&] { (void)module.kernel("k", 232'449); }),
              AllOf(HasSubstr("232449"), HasSubstr("232448")));
  const Kernel kernel = module.kernel("k");
  EXPECT_THAT(message([&] { kernel.launch({{1, 65536, 1}}, nullptr, &pair); }), HasSubstr("1 x 65536 x 1"));

  const auto foreign = [] {
    const ContextScope other(Context::for_device(1));
    return std::make_unique<OwnedStream>();
  }();
  EXPECT_THAT(message([&] { kernel.launch({}, foreign->get(), &pair); }),
              HasSubstr("a stream of the device"));
  EXPECT_THAT(error_of(ErrorKind::unavailable, [] { const Module other(cubin("sm_80"), "13.0"); }),
              HasSubstr("NO_BINARY_FOR_GPU"));
}

TEST_F(Driver, TensorMapsKeepToTheLimits) {
  const Buffer buffer(4096);
  const TensorMapSpec good{buffer.data(), 2, 2, {128, 16}, {256}, {64, 16}};
  alignas(128) std::array<std::byte, 128> map{};
  EXPECT_NO_THROW(encode(good, map.data()));

  std::vector<TensorMapSpec> bad(7, good);
  bad[0].base = buffer.data() + 2;
  bad[1].byte_strides[0] = 264;
  bad[2].dims[1] = 0;
  bad[3].box[1] = 257;
  bad[4].swizzle = 64;
  bad[5].element_bytes = 4;
  bad[6].box[0] = 4;
  for (const TensorMapSpec& spec : bad) {
    EXPECT_THAT(refusal([&] { encode(spec, map.data()); }), HasSubstr("dims [128, "));
  }
}

TEST_F(Driver, ARememberedTensorMapServesOnlyItsOwnSpec) {
  const Buffer buffer(1 << 16);
  for (int round = 0; round < 2; ++round) {
    for (std::size_t offset = 0; offset < buffer.size(); offset += 32) {
      for (const std::uint64_t rows : {5, 5, 6}) {
        // The fake driver's map starts with the address and the outermost size.
        alignas(128) std::array<std::uint64_t, 16> map{};
        encode({buffer.data() + offset, 2, 2, {128, rows}, {256}, {64, 16}}, map.data());
        ASSERT_EQ(map[0], reinterpret_cast<std::uintptr_t>(buffer.data() + offset));
        ASSERT_EQ(map[2], rows);
      }
    }
  }
}

TEST_F(Driver, MapsOfSmallTensorsLoseTheBitThatBlackwellFaultsOn) {
  const Buffer buffer(1 << 18);
  const auto bit_85 = [&](std::uint64_t rows, std::uint64_t stride) {
    alignas(128) std::array<std::uint64_t, 16> map{};
    encode({buffer.data(), 2, 2, {128, rows}, {stride}, {64, 16}}, map.data());
    return map[1] >> 21 & 1;
  };
  // The second time, the map is a remembered one.
  for (int round = 0; round < 2; ++round) EXPECT_EQ(bit_85(128, 1024), 0);
  EXPECT_EQ(bit_85(511, 256), 0);
  EXPECT_EQ(bit_85(512, 256), 1);
  EXPECT_EQ(bit_85(129, 1024), 1);
}

TEST_F(Driver, AllocatingAndLoadingLeaveACaptureValid) {
  const Variable times("FAKE_CUDA_KERNELS", "k=250");
  const OwnedStream stream;
  std::optional<Buffer> buffer;
  std::optional<Module> module;
  EXPECT_FALSE(capture_id(stream.get()));
  const Graph graph(stream.get(), [&] {
    EXPECT_TRUE(capture_id(stream.get()));
    buffer.emplace(16);
    module.emplace(cubin()).kernel("k").launch({}, stream.get(), &pair);
  });
  const Event start;
  const Event stop;
  start.record(stream.get());
  for (int i = 0; i < 4; ++i) graph.launch(stream.get());
  stop.record(stream.get());
  EXPECT_NEAR(stop.microseconds_since(start), 1000, 0.01);
}

TEST_F(Driver, SynchronisingSpoilsACaptureButNotItsStream) {
  const OwnedStream stream;
  const auto spoil = [&] {
    EXPECT_THAT(error_of(ErrorKind::cuda, [&] { synchronize(stream.get()); }), HasSubstr("UNSUPPORTED"));
    EXPECT_THAT(error_of(ErrorKind::cuda, [&] { capture_id(stream.get()); }), HasSubstr("INVALIDATED"));
  };
  EXPECT_THAT(error_of(ErrorKind::cuda, [&] { const Graph graph(stream.get(), spoil); }),
              HasSubstr("cuStreamEndCapture"));
  EXPECT_THROW(Graph(stream.get(), [] { throw std::logic_error(""); }), std::logic_error);
  EXPECT_FALSE(capture_id(stream.get()));
}

TEST_F(Driver, AFaultRuinsTheContextAndDestructorsStayQuiet) {
  const Variable fault("FAKE_CUDA_KERNELS", "k=fault");
  const Buffer buffer(16);
  const Module module(cubin());
  module.kernel("k").launch({}, nullptr, &pair);
  EXPECT_THAT(error_of(ErrorKind::cuda, [] { synchronize(); }), HasSubstr("ILLEGAL_ADDRESS"));
  EXPECT_THAT(error_of(ErrorKind::cuda, [] { const Buffer more(16); }), HasSubstr("ILLEGAL_ADDRESS"));
}

}  // namespace
}  // namespace hotforge::driver
