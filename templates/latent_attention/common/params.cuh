// Latent attention's parameters, and the sequences that they describe.
//
// Every kernel is a template over a traits struct T, which the host writes:
//
//   Element, Output              the types of Q and of the output
//   KvElement                    Element; E4M3; or u8, for rows of e4m3 values, their scales and bf16 rotary
//   values kHeads, kDepth, kValueDepth  a row's last kDepth - kValueDepth elements are its rotary part
//   kSparse                      whether each token has a list of the pool's rows
//   kBatchInvariant
#pragma once

#include "templates/common/divisor.cuh"
#include "templates/common/numeric.cuh"
#include "templates/common/strided.cuh"

namespace hotforge::latent {

/// The values of an e4m3_656 row that share a scale.
constexpr int kScaledTogether = 128;

template <class T>
constexpr int kRotaryDepth = T::kDepth - T::kValueDepth;
template <class T>
constexpr bool kNarrow = sizeof(typename T::KvElement) == 1;
template <class T>
constexpr bool kScaled = kSame<typename T::KvElement, u8>;

/// Rows whose two parts may lie apart.
struct SplitRows {
  Strided latent;
  Strided rotary;
};

/// Some query rows of a sequence. Row r is head r % H of token r / H.
struct QueryRows {
  /// Where the sequence's first token is in Q.
  int outer;
  int token;
  int first;
  int count;

  template <int kHeads>
  HF_INLINE char* in(const Strided& tensor, int row) const {
    const auto index = static_cast<u32>(first + row);
    return tensor.at(outer, token + static_cast<int>(index / kHeads), static_cast<int>(index % kHeads));
  }
};

/// What a slot holds. It has 0 parts if the slot is unused.
struct alignas(16) Cut {
  QueryRows rows;
  int part;
  int parts;
};

struct Sharing {
  Divisor team_size;
  Divisor teams;
  /// In key tiles.
  Divisor least_share;
};

struct Params {
  /// For the wgmma family: the cache's two parts, as (column, key, page).
  TensorMap maps[2];
  bool has_maps;
  SplitRows q;
  /// [page, key].
  SplitRows cache;
  Strided out;
  Strided lse;
  Strided max_scores;
  /// Both have a row for each sequence: the page table and the keys, or the indices and their count.
  Strided table;
  Strided lengths;
  const u32* q_offsets;
  const void* sinks;
  const float* descale;
  /// With q_offsets, two more than the batch: the rows after and before it, which see no key.
  int sequences;
  /// The tokens along Q's row dimension.
  Divisor tokens;
  int most_keys;
  Divisor page;
  u32 pages;
  float scale;
  bool causal;
  bool sinks_are_fp32;

  /// A team's blocks take neighbouring rows against the same keys, at the same time. They are a row of the
  /// grid.
  Sharing sharing;
  /// For each slot.
  Cut* cuts;
  float* partials;
};

/// Tokens that share their keys. With indices, each token is one.
struct Sequence {
  int outer;
  int token;
  int queries;
  int keys;
};

template <bool kSparse>
HF_INLINE Sequence sequence_of(const Params& p, int index) {
  const auto keys = [&](int outer, int token) {
    if (p.lengths.data == nullptr) return p.most_keys;
    return bounded(*reinterpret_cast<const u32*>(p.lengths.at(outer, token, 0)), p.most_keys);
  };
  if constexpr (kSparse) {
    const auto outer = static_cast<int>(p.tokens.quotient(index));
    const auto token = static_cast<int>(p.tokens.remainder(index));
    return {outer, token, 1, keys(outer, token)};
  }
  const auto tokens = static_cast<int>(p.tokens.value);
  if (p.q_offsets == nullptr) return {index, 0, tokens, keys(index, 0)};
  const int batch = p.sequences - 2;
  int begin = index <= batch ? bounded(p.q_offsets[index], tokens) : 0;
  // Callers pad offsets with 0 or -1 too, so the batch ends where they last rose.
  for (int i = batch - 1; index == batch && begin < tokens && i >= 0; --i) {
    const int earlier = bounded(p.q_offsets[i], tokens);
    if (earlier < begin) break;
    begin = earlier;
  }
  const int end = index == batch ? tokens : bounded(p.q_offsets[index < batch ? index + 1 : 0], tokens);
  // Ragged Q has no stride for `outer`.
  return {index, begin, most(end - begin, 0), index < batch ? keys(index, 0) : 0};
}

/// How many of its first keys a sequence's token sees. It may be negative.
HF_INLINE int keys_seen(const Params& p, const Sequence& s, int token) {
  return p.causal ? s.keys - (s.queries - 1 - token) : s.keys;
}

/// Where a key lies in the pool. Any page from Params::pages up means that it is skipped.
struct Place {
  u32 page;
  u32 key;
};

/// A key's entry in the table, for a sequence whose first token is given. It is apart from place_of() so that
/// its load can start early.
template <bool kSparse>
HF_INLINE u32 entry_of(const Params& p, int outer, int token, u32 key) {
  if (!kSparse && p.table.data == nullptr) return outer;
  return reinterpret_cast<const u32*>(
      p.table.at(outer, kSparse ? token : 0, 0))[kSparse ? key : p.page.quotient(key)];
}

template <bool kSparse>
HF_INLINE Place place_of(const Params& p, u32 entry, u32 key) {
  return kSparse ? Place{p.page.quotient(entry), p.page.remainder(entry)}
                 : Place{entry, p.page.remainder(key)};
}

HF_INLINE const char* row_at(const Strided& pool, Place place) {
  return pool.data + place.page * pool.outer + place.key * pool.row;
}

HF_INLINE float descale_of(const Params& p) { return p.descale != nullptr ? *p.descale : 1.0F; }

template <class T>
HF_INLINE float sink_of(const Params& p, int head) {
  if (p.sinks == nullptr) return -kInfinity;
  return p.sinks_are_fp32 ? static_cast<const float*>(p.sinks)[head]
                          : static_cast<const typename T::Element*>(p.sinks)[head];
}

}  // namespace hotforge::latent
