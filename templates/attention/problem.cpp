#include "templates/attention/problem.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "templates/attention/decode/family.h"
#include "templates/functor_case.h"
#include "templates/key_bound.h"

namespace hotforge::attention {
namespace {

constexpr std::int64_t kUnbalancedKeys = 8192;

Mask without_memory(const Mask& mask) {
  return transform(mask, [](Mask::Node node) {
    if (node.first) node.first = hotforge::without_memory(node.first);
    if (node.second) node.second = hotforge::without_memory(node.second);
    node.functor = hotforge::without_memory(node.functor);
    return mask_of(node);
  });
}

Sizes rounded(const Sizes& sizes) {
  return {Bucket::round(sizes.batch), Bucket::round(sizes.queries), Bucket::round(sizes.keys),
          Bucket::round(sizes.total_queries)};
}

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

std::vector<BatchGroup> batch_to_tune(const AttentionArgs& args, const Call& call) {
  std::vector<BatchGroup> batch = typical_batch(call.sizes);
  if (!args.kv_lengths && !args.kv_offsets) return batch;
  const Variant& v = call.variant;
  return likely_lengths(std::move(batch),
                        {.keys = args.k.shape[0] * (args.kv_offsets ? 1 : args.k.shape[1]),
                         .bytes_each = v.kv_heads * (v.depth + v.value_depth) * size_of(v.kv_dtype()),
                         .padded = !args.kv_offsets && !args.page_table});
}

std::span<const AttentionFamily* const> families_for(const Variant& variant, const Sizes& sizes) {
  static constexpr std::array kForTokens{&kDecodeFamily, &kFa3Family, &kFa2Family, &kNaiveFamily};
  static constexpr std::array kForManyRows{&kFa3Family, &kDecodeFamily, &kFa2Family, &kNaiveFamily};
  static constexpr std::array kInvariant{&kInvariantFamily, &kNaiveFamily};
  if (variant.batch_invariant) return kInvariant;
  if (sizes.queries > kDecodeQueries) return families();
  // Past two passes over the keys, a wgmma tile that holds the whole group is quicker.
  const bool many_rows = sizes.queries * variant.group() > 2 * std::int64_t{decode::most_rows(variant)};
  // But FA3 does not even out lengths, so one long sequence among short ones would leave most SMs idle.
  const bool even_enough = sizes.batch == 1 || sizes.keys <= kUnbalancedKeys;
  return many_rows && even_enough && variant.group() <= 64 && !variant.e4m3_kv ? kForManyRows : kForTokens;
}

}  // namespace

std::span<const AttentionFamily* const> families() {
  static constexpr std::array kFamilies{&kFa3Family, &kFa2Family, &kDecodeFamily, &kNaiveFamily};
  return kFamilies;
}

std::string_view sm90_family(const AttentionArgs& args, const Config& pins) {
  const Call call = check_call(args);
  if (!args.batch_invariant && pins.find("family") == kFa3Family.name) return kFa3Family.name;
  return families_for(call.variant, rounded(call.sizes)).front()->name;
}

Sizes sizes_of(const std::vector<BatchGroup>& batch) {
  Sizes sizes;
  for (const BatchGroup& group : batch) {
    sizes.batch += group.count;
    sizes.queries = std::max<std::int64_t>(sizes.queries, group.queries);
    sizes.keys = std::max<std::int64_t>(sizes.keys, group.keys);
    sizes.total_queries += std::int64_t{group.count} * group.queries;
  }
  return sizes;
}

AttentionProblem::AttentionProblem(const Variant& variant, const Mask& mask, Scenario scenario)
    : variant_(variant),
      mask_(without_memory(mask)),
      scenario_(std::move(scenario)),
      sizes_(rounded(sizes_of(scenario_.batch))) {
  sizes_.keys = std::max(sizes_.keys, Bucket::round(scenario_.max_keys));
  variant_.mask = mask_digest(mask_);
}

std::string AttentionProblem::variant() const {
  return fmt::format("{} mask={}", describe(variant_), mask_text(mask_));
}

Bucket AttentionProblem::bucket() const {
  Bucket bucket;
  bucket.add("batch", sizes_.batch).add("queries", sizes_.queries).add("keys", sizes_.keys);
  bucket.add("total", sizes_.total_queries).add("span", reach().span());
  if (scenario_.partitions != 0) bucket.add("partitions", scenario_.partitions);
  return bucket;
}

Work AttentionProblem::work() const {
  const Reach limits = reach();
  double pairs = 0;
  double keys = 0;
  double queries = 0;
  for (const BatchGroup& group : scenario_.batch) {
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
  const Variant& v = variant_;
  const int row_bytes = v.depth * size_of(v.dtype) + v.value_depth * size_of(v.out_dtype);
  return {
      2 * pairs * v.heads * (v.depth + v.value_depth),
      queries * v.heads * row_bytes + keys * v.kv_heads * (v.depth + v.value_depth) * size_of(v.kv_dtype())};
}

Selection AttentionProblem::select(const Gpu& gpu, const Config& pins) const {
  Selection selection = select_among(families_for(variant_, sizes_), *this, gpu, pins);
  const std::string_view family = selection.candidates.front().word("family");
  const bool slow =
      family == kNaiveFamily.name || (family == kDecodeFamily.name && sizes_.queries > kDecodeQueries);
  if (slow && !pins.find("family") && !selection.rejections.empty()) {
    const auto& [passed_over, reason] = selection.rejections.back();
    selection.warning = fmt::format("attention ({}) runs the slow {} kernel, as {} does not apply: {}",
                                    variant(), family, passed_over, reason);
  }
  return selection;
}

jit::Source AttentionProblem::source(const Gpu& gpu, const Config& config) const {
  return family_of(families_for(variant_, sizes_), config).source(*this, gpu, config);
}

std::unique_ptr<Launcher> AttentionProblem::launcher(const Gpu& gpu, const Config& config,
                                                     const driver::Module& module) const {
  return family_of(families_for(variant_, sizes_), config).launcher(*this, gpu, config, module);
}

SourceWriter write_variant(std::string_view kernel, const AttentionProblem& problem) {
  const Variant& v = problem.compiled();
  SourceWriter writer(kernel, "hotforge::attention");
  writer.type("Element", v.dtype).type("KvElement", v.kv_dtype()).type("Output", v.out_dtype);
  write_mask(writer, problem.mask());
  writer.constant("kHeads", v.heads).constant("kGroup", v.group());
  writer.constant("kDepth", v.depth).constant("kValueDepth", v.value_depth).constant("kPage", v.page);
  writer.flag("kSoftcap", v.softcap).flag("kAnyScale", v.any_scale);
  return writer;
}

std::string tensor_core_obstacle(const Variant& v) {
  if (v.dtype == DType::f32) return "q is fp32, and tensor cores take fp16 or bf16";
  for (const int depth : {v.depth, v.value_depth}) {
    const int step = 16 / size_of(v.kv_dtype());
    if (depth % step != 0 || depth > 256)
      return fmt::format("depth {} is not a multiple of {} up to 256", depth, step);
  }
  if (!v.aligned) return "the addresses and strides of q, k, v and out are not all multiples of 16 bytes";
  return {};
}

}  // namespace hotforge::attention

namespace hotforge {

template <>
Signature Operation<AttentionArgs>::signature(const AttentionArgs& args) {
  const attention::Call call = attention::check_call(args);
  const attention::Variant& v = call.variant;
  const attention::Sizes sizes = attention::rounded(call.sizes);
  return {std::int64_t(v.dtype),
          std::int64_t(v.out_dtype),
          v.heads,
          v.kv_heads,
          v.depth,
          v.value_depth,
          v.page,
          std::int64_t{v.softcap},
          std::int64_t{v.any_scale},
          std::int64_t{v.aligned},
          std::int64_t(v.mask),
          std::int64_t{v.e4m3_kv},
          std::int64_t{v.batch_invariant},
          Bucket::round(args.partitions),
          sizes.batch,
          sizes.queries,
          sizes.keys,
          sizes.total_queries,
          Bucket::round(attention::reach_of(args.mask).span())};
}

template <>
std::shared_ptr<const Problem> Operation<AttentionArgs>::problem(const AttentionArgs& args) {
  using attention::Operand;
  const attention::Call call = attention::check_call(args);
  const Operand operand = args.page_table   ? Operand::paged
                          : args.slot_table ? Operand::continuous
                          : args.q_offsets  ? Operand::ragged
                                            : Operand::dense;
  return std::make_shared<attention::AttentionProblem>(
      call.variant, args.mask,
      attention::Scenario{operand, attention::batch_to_tune(args, call), args.softcap, bool(args.sinks),
                          bool(args.lse), args.partitions, static_cast<int>(call.sizes.keys)});
}

template <>
void Operation<AttentionArgs>::visit_tensors(const AttentionArgs& args, void* state, TensorVisitor visit) {
  attention::for_each_tensor(
      args, [&](std::string_view name, const Tensor& tensor) { visit(state, name, tensor); });
}

}  // namespace hotforge
