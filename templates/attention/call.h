// From a call's arguments to what is compiled in, what chooses the config, and what the kernel is given.
// Nothing here allocates unless it refuses.
#pragma once

#include <cstdint>
#include <string>

#include "hotforge/attention.h"
#include "templates/attention/params.cuh"

namespace hotforge::attention {

constexpr int kMaxDepth = 4096;
constexpr int kMaxHeads = 4096;
constexpr int kMaxBatch = 1 << 22;
constexpr int kMaxPartitions = 1 << 20;
/// The most queries in a sequence that count as decoding.
constexpr int kDecodeQueries = 16;
/// Query rows over all sequences and heads. Items are counted in 32 bits.
constexpr std::int64_t kMaxRows = std::int64_t{1} << 30;

/// Whether the scale can wait for the softmax, which takes the maximum before it multiplies.
constexpr bool is_ordinary_scale(float scale) { return scale > 1e-30F && scale < 1e30F; }

/// All that is compiled in. Dense, ragged and continuous operands share their kernels, and so do calls with
/// and without lengths, sinks and LSE.
struct Variant {
  DType dtype = DType::bf16;
  DType out_dtype = DType::bf16;
  int heads = 0;
  int kv_heads = 0;
  int depth = 0;
  int value_depth = 0;
  /// Keys in a page; 0 if K and V are not paged.
  int page = 0;
  bool softcap = false;
  /// The scale need not be an ordinary one: it may be zero or negative.
  bool any_scale = false;
  /// Every row of Q, K, V and the output starts on a 16-byte boundary and is a multiple of 16 bytes long.
  bool aligned = true;
  /// mask_digest() of the mask.
  std::uint64_t mask = 0;
  /// K and V are e4m3. Otherwise they have Q's dtype.
  bool e4m3_kv = false;
  bool batch_invariant = false;
  /// No call has this. It marks a launcher that leaves sequences of up to kDecodeQueries to another.
  bool prompts_only = false;

  [[nodiscard]] DType kv_dtype() const { return e4m3_kv ? DType::e4m3 : dtype; }
  [[nodiscard]] int group() const { return heads / kv_heads; }
  friend bool operator==(const Variant&, const Variant&) = default;
};

/// Without the mask, which only its digest stands for.
std::string describe(const Variant& variant);

/// Host-side bounds.
struct Sizes {
  std::int64_t batch = 0;
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  std::int64_t total_queries = 0;
};

struct Call {
  Variant variant;
  /// By the caller's bounds, which may be wrong.
  Sizes sizes;
  /// The most queries that a sequence has room for.
  std::int64_t query_room = 0;

  /// A call with no queries has nothing to launch.
  [[nodiscard]] bool empty() const { return sizes.total_queries == 0; }
};

/// Refuses bad arguments.
Call check_call(const AttentionArgs& args);

/// For a launch. Also refuses a call that a kernel compiled for `compiled` cannot run, and outputs that share
/// memory with other tensors.
Call check_call(const AttentionArgs& args, const Variant& compiled);

/// Visits those that are present.
template <class Visit>
void for_each_tensor(const AttentionArgs& args, const Visit& visit) {
  const auto see = [&](std::string_view name, const Tensor& tensor) {
    if (tensor) visit(name, tensor);
  };
  see("q", args.q);
  see("k", args.k);
  see("v", args.v);
  see("out", args.out);
  see("lse", args.lse);
  see("sinks", args.sinks);
  see("q_offsets", args.q_offsets);
  see("q_lengths", args.q_lengths);
  see("kv_offsets", args.kv_offsets);
  see("kv_lengths", args.kv_lengths);
  see("slot_table", args.slot_table);
  see("page_table", args.page_table);
  see("new_key_offsets", args.new_key_offsets);
  see("k_descale", args.k_descale);
  see("v_descale", args.v_descale);
  for (const Mask::Node& node : args.mask.nodes()) {
    see("the mask's tensor", node.first);
    see("the mask's tensor", node.second);
    for (const Functor::Field& field : node.functor.fields()) see(field.name, field.tensor);
  }
}

/// For arguments that check_call accepted.
void fill_params(const AttentionArgs& args, const Call& call, AttentionParams& params);

/// A [outer, row, head, depth] or [row, head, depth] tensor with byte strides.
Strided strided(const Tensor& tensor);
/// The same for an LSE, which is [outer, head, row] or [head, row].
Strided strided_lse(const Tensor& lse);

}  // namespace hotforge::attention
