// Every attention kernel is a template over a traits struct T, which the host writes:
//
//   Element, KvElement, Output  the types of Q, of K and V, and of the output
//   Mask                        an expression from mask.cuh
//   kHeads, kKvHeads, kDepth, kValueDepth
//   kPage                       keys in a page; 0 if K and V are not paged
//   kSoftcap, kAnyScale         whether scores are capped, and whether the scale may be zero or negative
//   kUnaligned                  whether some row does not start on 16 bytes
//   kBatchInvariant             whether a sequence's bits must not depend on the rest of the batch
//   kSettings                   the family's tunable Settings
#pragma once

#include "templates/common/numeric.cuh"

namespace hotforge::attention {

/// Query heads for each KV head.
template <class T>
constexpr int kGroup = T::kHeads / T::kKvHeads;

template <class T>
constexpr bool kE4m3 = kSame<typename T::KvElement, E4M3>;

}  // namespace hotforge::attention
