// An attention problem's sizes and work, which families suit it, and how they tile it.
#include <algorithm>

#include "ops/attention/operation.h"

namespace hotforge::attention {
namespace {

// A batch with the given bounds: one longest sequence, and the other queries spread evenly.
std::vector<BatchGroup> typical_batch(const Sizes& sizes) {
  const auto keys = static_cast<int>(sizes.keys);
  const auto others = static_cast<int>(sizes.batch - 1);
  if (others <= 0 || sizes.total_queries == sizes.batch * sizes.queries) {
    return {{static_cast<int>(sizes.batch), static_cast<int>(sizes.queries), keys}};
  }
  const auto rest = static_cast<int>(sizes.total_queries - sizes.queries);
  const auto cached = static_cast<int>(std::max<std::int64_t>(sizes.keys - sizes.queries, 0));
  std::vector<BatchGroup> batch{{1, static_cast<int>(sizes.queries), keys}};
  const auto add = [&](int count, int queries) {
    if (count > 0) batch.push_back({count, queries, std::min(cached + queries, keys)});
  };
  add(rest % others, rest / others + 1);
  add(others - rest % others, rest / others);
  return batch;
}

}  // namespace

AttentionProblem problem_of(const Call& call) {
  const AttentionArgs& args = call.args;
  Batch batch{typical_batch(call.sizes), static_cast<int>(call.sizes.keys)};
  if (args.kv_lengths || args.kv_offsets) {
    batch.groups = likely_lengths(
        batch.groups, {.keys = args.k.shape[0] * (args.kv_offsets ? 1 : args.k.shape[1]),
                       .bytes_each = std::int64_t{call.variant.kv_heads} * call.variant.key_bytes(),
                       .padded = !args.kv_offsets && !args.page_table});
  }
  return {.mask = without_memory(args.mask),
          .operand = args.page_table   ? Operand::paged
                     : args.slot_table ? Operand::continuous
                     : args.q_offsets  ? Operand::ragged
                                       : Operand::dense,
          .batch = std::move(batch),
          .softcap = args.softcap,
          .sinks = bool(args.sinks),
          .lse = bool(args.lse),
          .partitions = args.partitions};
}

Sizes sizes_of(const AttentionProblem& problem) {
  const Batch& batch = problem.batch;
  return {batch.sequences(), batch.longest(&BatchGroup::queries), batch.key_bound(),
          batch.tokens(),    reach_of(problem.mask).span(),       problem.partitions};
}

Work work_of(const AttentionProblem& problem) {
  const Reach limits = reach_of(problem.mask);
  double pairs = 0;
  double keys = 0;
  double queries = 0;
  for (const BatchGroup& group : problem.batch.groups) {
    std::int64_t visible = 0;
    for (int position = group.keys - group.queries; position < group.keys; ++position) {
      visible += limits.visible(position, group.keys);
    }
    pairs += static_cast<double>(visible) * group.count;
    const std::int64_t read = std::min(
        limits.visible(group.keys - group.queries, group.keys) + group.queries - 1, std::int64_t{group.keys});
    keys += static_cast<double>(std::max<std::int64_t>(read, 0)) * group.count;
    queries += static_cast<double>(group.queries) * group.count;
  }
  const Variant& v = problem.variant;
  const int row_bytes = v.depth * size_of(v.q_dtype) + v.value_depth * size_of(v.out_dtype);
  return {2 * pairs * v.heads * (v.depth + v.value_depth),
          queries * v.heads * row_bytes + keys * v.kv_heads * v.key_bytes()};
}

const AttentionFamily& first_family(const Variant& v, const Sizes& sizes) {
  if (v.batch_invariant) return kInvariant;
  if (sizes.queries > kDecodeQueries || std::max(v.depth, v.value_depth) > 256) return kFa3;
  // The decode kernel merges a sequence's parts in one block, which takes long for more than 16 rows.
  const int most_rows = bound_by_latency(v, sizes) ? 32 : 16;
  return Bucket::round(sizes.queries) * v.group() > most_rows ? kFa3 : kDecode;
}

void reorder(const AttentionProblem& problem, Families& families) {
  const AttentionFamily* const first = &first_family(problem.variant, problem.sizes);
  if (first == &kInvariant) {
    families = {first, &kNaive};
  } else if (problem.sizes.queries <= kDecodeQueries) {
    std::erase(families, &kDecode);
    families.insert(families.begin() + (first == &kDecode ? 0 : 1), &kDecode);
  }
}

std::string warning(const AttentionProblem& problem, const Config& pins, const Selection& selection) {
  const std::string_view family = selection.candidates.front().word("family");
  const bool slow =
      family == kNaive.name || (family == kDecode.name && problem.sizes.queries > kDecodeQueries);
  if (!slow || pins.find("family") || selection.rejections.empty()) return {};
  const auto& [passed_over, reason] = selection.rejections.back();
  return fmt::format("attention ({}) runs the slow {} kernel, as {} does not apply: {}",
                     kOperation.variant_of(problem), family, passed_over, reason);
}

std::string tensor_core_obstacle(const AttentionProblem& problem, int most_depth) {
  const Variant& v = problem.variant;
  if (v.dtype == DType::f32) return "q is fp32, and tensor cores take fp16 or bf16";
  for (const int depth : {v.depth, v.value_depth}) {
    const int step = slices_of(depth) * 16 / size_of(v.kv_dtype);
    if (depth % step != 0 || depth > most_depth)
      return fmt::format("depth {} is not a multiple of {} up to {}", depth, step, most_depth);
  }
  if (v.unaligned) return "the addresses and strides of q, k, v and out are not all multiples of 16 bytes";
  return {};
}

int best_pack(const AttentionProblem& problem, int bm, int parts) {
  const int group = problem.variant.group();
  // Each sequence leaves a tile part empty, so decodes beside a prompt want their whole group in one.
  const Sizes& sizes = problem.sizes;
  const auto queries = static_cast<double>(
      std::max<std::int64_t>(sizes.total_queries / std::max<std::int64_t>(sizes.batch, 1), 1));
  const auto waste = [&](int pack) {
    const int tokens = bm / parts / pack * parts;
    return static_cast<double>(bm) / (tokens * pack) * (1 + tokens / queries);
  };
  int best = 1;
  for (int pack = 2; pack <= std::min({group, bm / parts, kMaxPack}); ++pack) {
    if (group % pack == 0 && waste(pack) < waste(best)) best = pack;
  }
  return best;
}

Schedule schedule_for(const Variant& variant, Tiling tiling, const AttentionParams& params,
                      const Sizes& sizes) {
  const bool ragged = params.q_offsets != nullptr;
  const std::int64_t head_bytes = std::max<std::int64_t>(sizes.keys, 1) * variant.key_bytes();
  const std::int64_t kv_heads = variant.kv_heads * (ragged ? 1 : sizes.batch);
  const std::int64_t work_tiles =
      schedule_length(ragged, params.batch, params.q_rows, tiling.tokens) * (variant.heads / tiling.heads);
  const int columns_each = variant.group() / tiling.heads;
  // With fewer work tiles, a section's longest would outlast its others.
  constexpr std::int64_t kLeastTiles = 256;
  const std::int64_t tiles_each =
      columns_each * ceil_div<std::int64_t>(std::max<std::int64_t>(sizes.queries, 1), tiling.tokens);
  const std::int64_t fitting = std::max(kSectionBytes / head_bytes, ceil_div(kLeastTiles, tiles_each));
  return {static_cast<u32>(work_tiles), static_cast<u32>(section_of(kv_heads, fitting) * columns_each)};
}

}  // namespace hotforge::attention
