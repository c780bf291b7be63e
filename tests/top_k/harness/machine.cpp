#include "tests/top_k/harness/machine.h"

#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <vector>

#include "templates/top_k/order.cuh"

namespace hotforge::testing {
namespace {

constexpr std::size_t kStackBytes = 32 << 10;

enum class Waits { nothing, warp, block, cluster, exit };

struct Fiber {
  ucontext_t context{};
  Waits waits = Waits::nothing;
  u32 offered = 0;
};

struct alignas(16) Chunk {
  std::array<u32, 4> words;
};

struct State {
  Machine::Cluster cluster;
  const std::function<void()>& kernel;
  std::mt19937 random;
  std::vector<Fiber> fibers;
  std::vector<std::vector<Chunk>> memory;
  ucontext_t scheduler{};
  std::array<u32, 32> gathered{};
  int current = 0;
  int barriers = 0;
  bool stray = false;
};

State* state = nullptr;

void yield(Waits waits) {
  Fiber& fiber = state->fibers[state->current];
  fiber.waits = waits;
  if (state->current == 0 && (waits == Waits::block || waits == Waits::cluster)) ++state->barriers;
  swapcontext(&fiber.context, &state->scheduler);
}

void start() {
  state->kernel();
  yield(Waits::exit);
}

void scramble(std::vector<Chunk>& memory) {
  for (Chunk& chunk : memory) chunk.words.fill(state->random());
}

bool all_wait(std::span<const Fiber> fibers, Waits waits) {
  return std::ranges::all_of(fibers, [=](const Fiber& fiber) { return fiber.waits == waits; });
}

// Runs a warp up to its next barrier.
void advance(int warp) {
  const std::span lanes = std::span(state->fibers).subspan(32 * warp, 32);
  do {
    for (int lane = 0; lane < 32; ++lane) state->gathered[lane] = lanes[lane].offered;
    const u32 order = state->random();
    for (u32 turn = 0; turn < 32; ++turn) {
      state->current = 32 * warp + static_cast<int>((turn ^ order) % 32);
      swapcontext(&state->scheduler, &state->fibers[state->current].context);
    }
  } while (all_wait(lanes, Waits::warp));
  if (!all_wait(lanes, lanes[0].waits)) throw std::logic_error("a warp's lanes wait for different things");
}

}  // namespace

int Machine::run(Cluster cluster, unsigned seed, const std::function<void()>& kernel) {
  const int count = cluster.blocks * cluster.threads;
  State own{cluster, kernel, std::mt19937(seed), std::vector<Fiber>(count),
            std::vector(cluster.blocks, std::vector<Chunk>(ceil_div(cluster.shared_bytes, sizeof(Chunk))))};
  state = &own;
  std::ranges::for_each(own.memory, scramble);
  const auto stacks = std::make_unique_for_overwrite<std::byte[]>(count * kStackBytes);
  for (int i = 0; i < count; ++i) {
    ucontext_t& context = own.fibers[i].context;
    getcontext(&context);
    context.uc_stack = {&stacks[i * kStackBytes], 0, kStackBytes};
    makecontext(&context, start, 0);
  }

  const int warps = cluster.threads / 32;
  std::vector<int> ready;
  const auto release = [&](int first_warp, int warp_count) {
    for (Fiber& fiber : std::span(own.fibers).subspan(32 * first_warp, 32 * warp_count))
      fiber.waits = Waits::nothing;
    for (int i = 0; i < warp_count; ++i) ready.push_back(first_warp + i);
  };
  for (release(0, count / 32); !ready.empty();) {
    // Mostly the newest, so that one block may run far ahead too.
    if (own.random() % 4 == 0) std::swap(ready[own.random() % ready.size()], ready.back());
    const int block = ready.back() / warps;
    advance(ready.back());
    ready.pop_back();
    const std::span fibers = std::span(own.fibers).subspan(block * cluster.threads, cluster.threads);
    const auto before = std::ssize(ready);
    if (all_wait(fibers, Waits::exit)) scramble(own.memory[block]);
    // A block's barrier does not wait for warps that have left. Here those are its last ones.
    const auto staying =
        static_cast<int>(std::ranges::find(fibers, Waits::exit, &Fiber::waits) - fibers.begin());
    if (all_wait(fibers.first(staying), Waits::block) && all_wait(fibers.subspan(staying), Waits::exit))
      release(block * warps, staying / 32);
    if (all_wait(own.fibers, Waits::cluster)) release(0, count / 32);
    std::shuffle(ready.begin() + before, ready.end(), own.random);
  }
  state = nullptr;
  if (own.stray) throw std::logic_error("a count fell outside the histogram");
  if (!all_wait(own.fibers, Waits::exit))
    throw std::logic_error("threads wait at a barrier that others never reach");
  return own.barriers;
}

int Machine::thread() { return state->current % state->cluster.threads; }
int Machine::rank() { return state->current / state->cluster.threads; }
void Machine::sync_block() { yield(Waits::block); }
void Machine::sync_cluster() { yield(Waits::cluster); }
std::byte* Machine::memory_of(int rank) {
  return reinterpret_cast<std::byte*>(state->memory.at(rank).data());
}

void Machine::count(u32* bins, u32 code, u32 first) {
  if (code - first <= topk::kBins) {
    ++bins[code - first];
  } else {
    state->stray = true;
  }
}

const std::array<u32, 32>& Machine::of_warp(u32 value) {
  state->fibers[state->current].offered = value;
  yield(Waits::warp);
  return state->gathered;
}

u32 Machine::prefix_sum(u32 value) {
  const auto& all = of_warp(value);
  return std::accumulate(all.begin(), all.begin() + thread() % 32 + 1, 0U);
}

u32 Machine::warp_sum(u32 value) {
  const auto& all = of_warp(value);
  return std::accumulate(all.begin(), all.end(), 0U);
}

u32 Machine::warp_min(u32 value) { return std::ranges::min(of_warp(value)); }

}  // namespace hotforge::testing
