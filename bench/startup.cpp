// What attention costs the host: a process's first call, and a call beside a bare launch.
// Prints one JSON object of microseconds.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <vector>

#include <unistd.h>

#include "base/temporary_folder.h"
#include "driver/buffer.h"
#include "driver/context.h"
#include "driver/kernel.h"
#include "driver/stream.h"
#include "hotforge/hotforge.h"
#include "jit/compiler.h"

namespace {

using namespace hotforge;

constexpr int kCalls = 200;
constexpr std::size_t kLayers = 32;
constexpr int kRounds = 101;
constexpr int kLaterProcesses = 3;
constexpr std::string_view kChildFlag = "--first-call";

// Causal attention with Llama 3 8B's heads, on zeros.
class Attention {
 public:
  Attention(std::int64_t batch, std::int64_t tokens) {
    args.q = tensor(batch, tokens, 32);
    args.k = tensor(batch, tokens, 8);
    args.v = tensor(batch, tokens, 8);
    args.out = tensor(batch, tokens, 32);
    args.mask = Mask::causal();
    driver::synchronize();
  }

  AttentionArgs args;

 private:
  Tensor tensor(std::int64_t batch, std::int64_t tokens, std::int64_t heads) {
    constexpr std::int64_t kDepth = 128;
    const driver::Buffer& buffer =
        buffers_.emplace_back(batch * tokens * heads * kDepth * size_of(DType::bf16));
    driver::fill(buffer.data(), 0, buffer.size());
    Tensor result(buffer.data(), DType::bf16, {batch, tokens, heads, kDepth});
    result.device = driver::Context::current().device;
    return result;
  }

  std::vector<driver::Buffer> buffers_;
};

template <class Work>
double microseconds(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

// Runs in a new process: from the call to its result, with the context and the inputs already made.
void print_first_call() {
  const Attention attention(4, 4096);
  const double time = microseconds([&] {
    flash_attention(attention.args);
    driver::synchronize();
  });
  fmt::print("{} {}\n", time, Runtime::global().counters().compiles);
}

double first_call_in_child(bool should_compile) {
  const std::string command = fmt::format("/proc/{}/exe {}", getpid(), kChildFlag);
  // NOLINTNEXTLINE(bugprone-command-processor): the command is this program.
  std::FILE* const child = popen(command.c_str(), "r");
  if (child == nullptr) throw std::runtime_error("cannot start a process for the first call");
  double time = 0;
  int compiles = 0;
  // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): print_first_call() wrote these.
  const int fields = std::fscanf(child, "%lf %d", &time, &compiles);
  if (pclose(child) != 0 || fields != 2) throw std::runtime_error("the first call failed");
  if ((compiles > 0) != should_compile) {
    throw std::runtime_error(fmt::format("the first call compiled {} kernels with {} cache", compiles,
                                         should_compile ? "an empty" : "a full"));
  }
  return time;
}

// A bare launch, a prepared call and a one-call, in turns.
std::array<double, 3> host_times() {
  // The calls go through a model's layers, each with its own tensors.
  std::vector<Attention> layers;
  while (layers.size() < kLayers) layers.emplace_back(1, 128);
  const driver::OwnedStream owned;
  Stream stream = owned.get();
  const AttentionPlan plan = prepare(layers[0].args);

  const jit::Source source{"nothing", "extern \"C\" __global__ void nothing(int) {}"};
  const jit::Compiler compiler(std::vector<jit::Header>{});
  const driver::Module module(compiler.compile(source, {driver::Context::current().gpu.target()}).cubin);
  const driver::Kernel nothing = module.kernel("nothing");
  const int parameter = 0;

  const std::array<std::function<void(const AttentionArgs&)>, 3> calls{
      [&](const AttentionArgs&) { nothing.launch({}, stream, &parameter); },
      [&](const AttentionArgs& args) { plan.run(args, stream); },
      [&](const AttentionArgs& args) { flash_attention(args, stream); }};
  std::array<std::vector<double>, 3> samples;
  for (int round = 0; round < kRounds; ++round) {
    for (std::size_t i = 0; i < calls.size(); ++i) {
      const double time = microseconds([&] {
        for (int call = 0; call < kCalls; ++call) calls[i](layers[call % kLayers].args);
      });
      samples[i].push_back(time / kCalls);
      driver::synchronize(stream);
    }
  }
  return {median(samples[0]), median(samples[1]), median(samples[2])};
}

// Points this process and its children at an empty cache, whatever the environment says.
void use_empty_cache(const TemporaryFolder& folder) {
  setenv("HOTFORGE_CACHE", (folder / "cache.db").c_str(), 1);
  unsetenv("HOTFORGE_SHIPPED");
  unsetenv("HOTFORGE_MODE");
}

}  // namespace

int main(int argc, char** argv) try {
  const driver::ContextScope scope(driver::Context::current());
  if (argc == 2 && argv[1] == kChildFlag) {
    print_first_call();
    return 0;
  }
  const TemporaryFolder folder;
  use_empty_cache(folder);
  const double cold = first_call_in_child(true);
  std::vector<double> warm(kLaterProcesses);
  for (double& time : warm) time = first_call_in_child(false);
  const auto [bare, prepared, one_call] = host_times();
  fmt::print(
      "{{\"first_call_cold_us\": {:.0f}, \"first_call_warm_us\": {:.0f}, \"bare_launch_us\": {:.2f}, "
      "\"prepared_us\": {:.2f}, \"one_call_us\": {:.2f}}}\n",
      cold, median(warm), bare, prepared, one_call);
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "startup_bench: {}\n", error.what());
  return 1;
}
