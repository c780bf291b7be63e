// Every attention kernel is a template over a traits struct T, which the host writes:
//
//   QElement, KvElement, Output the types of Q, of K and V, and of the output
//   Element                     that of sinks and of 16-bit products: Q's, unless that is e4m3
//   Mask                        an expression from mask.cuh
//   kHeads, kKvHeads, kDepth, kValueDepth
//   kPage                       keys in a page; 0 if K and V are not paged
//   kSoftcap, kAnyScale         whether scores are capped, and whether the scale may be zero or negative
//   kUnaligned                  whether some row does not start on 16 bytes
//   kBatchInvariant             whether a sequence's bits must not depend on the rest of the batch
//   kSettings                   the family's tunable Settings
#pragma once

#include "templates/attention/common/params.cuh"
#include "templates/common/numeric.cuh"

namespace hotforge::attention {

/// Query heads for each KV head.
template <class T>
constexpr int kGroup = T::kHeads / T::kKvHeads;

template <class T>
constexpr bool kE4m3 = kSame<typename T::KvElement, E4M3>;

template <class T>
constexpr bool kE4m3Queries = kSame<typename T::QElement, E4M3>;

/// What the products of stored queries and keys are multiplied by.
template <class T>
HF_INLINE float score_descale(const AttentionParams& p, int batch, int kv_head) {
  return p.k_descale.at(batch, kv_head) * (kE4m3Queries<T> ? p.q_descale.at(batch, kv_head) : 1.0F);
}

/// A row of more than 256 values is too wide for its threads' registers. So it is computed in two slices,
/// each of which works out the scores for itself.
HF_INLINE constexpr int slices_of(int value_depth) { return value_depth > 256 ? 2 : 1; }

/// The traits of a kernel that sees one slice.
template <class T>
struct Slice : T {
  using Whole = T;
  static constexpr int kSlices = slices_of(T::kValueDepth);
  static constexpr int kValueDepth = T::kValueDepth / kSlices;
};

}  // namespace hotforge::attention
