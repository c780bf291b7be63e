// A model of one cluster of a GPU, on which the top-k selection runs unchanged.
#pragma once

#include <array>
#include <cstddef>
#include <functional>

#include "templates/common/portable.cuh"

namespace hotforge::testing {

/// Each thread is a fiber. A warp, drawn at random, runs as far ahead of the others as the barriers allow, so
/// a missing barrier gives wrong answers. Shared memory starts as noise, and is noise again once its block
/// has left.
struct Machine {
  struct Cluster {
    int blocks;
    int threads;
    std::size_t shared_bytes;
  };
  /// Throws if threads wait for one another for ever. Returns how many barriers the first thread met.
  static int run(Cluster cluster, unsigned seed, const std::function<void()>& kernel);

  static int thread();
  static int fresh_thread() { return thread(); }
  static int rank();
  static void sync_block();
  static void sync_cluster();

  template <class S>
  static S& shared() {
    return *reinterpret_cast<S*>(memory_of(rank()));
  }
  template <class S>
  static S* in_block(S* own, int other) {
    return reinterpret_cast<S*>(reinterpret_cast<std::byte*>(own) - memory_of(rank()) + memory_of(other));
  }

  static auto* global(auto* pointer) { return pointer; }
  static u32 add(u32* counter, u32 value) { return (*counter += value) - value; }
  static void count(u32* bins, u32 code, u32 first);
  static void fetch(u32* to, const float* from) { *to = bit_cast<u32>(*from); }
  static void wait_for_fetches() {}
  static void prefetch(const float* scores) { [[maybe_unused]] const volatile float read = *scores; }
  static u32 append_sign(u32 mask, u32 word) { return mask << 1 | word >> 31; }

  static u32 masked(u32 word, u32 mask, int bit) { return (mask >> bit & 1) * word; }

  static u32 shuffle(u32 value, int lane) { return of_warp(value).at(lane); }
  static u32 shuffle_xor(u32 value, int bits) { return of_warp(value).at(thread() % 32 ^ bits); }
  static u32 ballot(bool vote) { return warp_sum(u32{vote} << thread() % 32); }
  static u32 prefix_sum(u32 value);
  static u32 warp_sum(u32 value);
  static u32 warp_min(u32 value);
  static u32 warp_max(u32 value) { return ~warp_min(~value); }

 private:
  static std::byte* memory_of(int rank);
  /// Waits for the whole warp, and gives every lane's value.
  static const std::array<u32, 32>& of_warp(u32 value);
};

}  // namespace hotforge::testing
