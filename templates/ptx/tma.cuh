// The tensor memory accelerator (SM90 and later). One elected lane issues each of these.
#pragma once

#include "templates/ptx/mbarrier.cuh"

namespace hotforge::ptx {

HF_INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" : : "l"(&map)); }

/// Loads one box. Coordinates are innermost first, one for each of the map's dimensions.
HF_INLINE void tma_load(u32 to, const TensorMap& map, Barrier& full, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, "
      "%6}], [%2];"
      :
      : "r"(to), "l"(&map), "r"(full.address()), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

HF_INLINE void tma_load(u32 to, const TensorMap& map, Barrier& full, int x, int y, int z, int w, int v) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, "
      "%6, %7}], [%2];"
      :
      : "r"(to), "l"(&map), "r"(full.address()), "r"(x), "r"(y), "r"(z), "r"(w), "r"(v)
      : "memory");
}

/// The box, and its count of bytes, go to the same places in each of a cluster's `kBlocks` blocks.
template <int kBlocks = 1>
HF_INLINE void tma_load(u32 to, const TensorMap& map, Barrier& full, int x, int y) {
  if constexpr (kBlocks == 1) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], "
        "[%2];"
        :
        : "r"(to), "l"(&map), "r"(full.address()), "r"(x), "r"(y)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%3, %4}], [%2], %5;"
        :
        : "r"(to), "l"(&map), "r"(full.address()), "r"(x), "r"(y), "h"(static_cast<u16>((1 << kBlocks) - 1))
        : "memory");
  }
}

/// Brings one box into L2.
HF_INLINE void tma_prefetch(const TensorMap& map, int x, int y, int z, int w, int v) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];"
               :
               : "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(v)
               : "memory");
}

/// A cache hint for the copies below.
HF_INLINE u64 l2_policy(bool read_once) {
  u64 once;
  u64 again;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(once));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(again));
  return read_once ? once : again;
}

/// A box of rows, from a map of (column, row, page).
HF_INLINE void tma_load_rows(u32 to, const TensorMap& map, Barrier& full, int row, int page, u64 policy,
                             int column = 0) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
      "[%1, {%6, %3, %4}], [%2], %5;"
      :
      : "r"(to), "l"(&map), "r"(full.address()), "r"(row), "r"(page), "l"(policy), "r"(column)
      : "memory");
}

HF_INLINE void tma_prefetch_rows(const TensorMap& map, int row, int page, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {0, %1, %2}], %3;"
               :
               : "l"(&map), "r"(row), "r"(page), "l"(policy));
}

/// Needs no map. Both addresses and the size are multiples of 16 bytes.
HF_INLINE void bulk_load(u32 to, const void* from, int bytes, Barrier& full, u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;"
      :
      : "r"(to), "l"(from), "r"(bytes), "r"(full.address()), "l"(policy)
      : "memory");
}

/// Stores one box, but for its out-of-range elements.
HF_INLINE void tma_store(u32 from, const TensorMap& map, int x, int y, int z, int w, int v) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];"
               :
               : "r"(from), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(v)
               : "memory");
}

/// Returns once this thread's stores have read their shared memory.
HF_INLINE void wait_stores_read() {
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" : : : "memory");
}

/// Orders ordinary shared-memory writes before later reads by TMA or wgmma.
HF_INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }

}  // namespace hotforge::ptx
