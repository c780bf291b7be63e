#include "templates/fp8_index/problem.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "templates/key_bound.h"

namespace hotforge::indexer {
namespace {

constexpr std::array<std::string_view, 3> kMasks{"none", "causal", "range"};

Sizes rounded(const Sizes& sizes) {
  return {Bucket::round(sizes.batch), Bucket::round(sizes.queries), Bucket::round(sizes.keys)};
}

std::int64_t tokens_of(const std::vector<BatchGroup>& batch) {
  std::int64_t tokens = 0;
  for (const BatchGroup& group : batch) tokens += std::int64_t{group.count} * group.queries;
  return tokens;
}

void check_batch(const std::vector<BatchGroup>& batch) {
  const Sizes sizes = sizes_of(batch);
  const std::int64_t tokens = tokens_of(batch);
  if (sizes.batch > kMaxBatch) refuse("batch has {} sequences; the limit is {}", sizes.batch, kMaxBatch);
  if (tokens > kMaxTokens) refuse("batch has {} query tokens; the limit is {}", tokens, kMaxTokens);
  if (sizes.keys > kMaxKeys) refuse("batch has a sequence of {} keys; the limit is {}", sizes.keys, kMaxKeys);
  if (tokens * sizes.keys > kMaxPairs)
    refuse("batch has {} scores; the limit is {}", tokens * sizes.keys, kMaxPairs);
}

}  // namespace

std::span<const IndexFamily* const> families() {
  // tcgen05 comes after scalar so that it is never the default: it must first pass the tuner's check.
  static constexpr std::array kFamilies{&kWgmmaFamily, &kScalarFamily, &kTcgen05Family};
  return kFamilies;
}

Sizes sizes_of(const std::vector<BatchGroup>& batch) {
  Sizes sizes;
  for (const BatchGroup& group : batch) {
    sizes.batch += group.count;
    sizes.keys = std::max<std::int64_t>(sizes.keys, group.keys);
  }
  sizes.queries = ceil_div(tokens_of(batch), std::max<std::int64_t>(sizes.batch, 1));
  return sizes;
}

IndexProblem::IndexProblem(const Variant& variant, Scenario scenario)
    : variant_(variant), scenario_(std::move(scenario)), sizes_(rounded(sizes_of(scenario_.batch))) {
  sizes_.keys = std::max(sizes_.keys, Bucket::round(scenario_.max_keys));
}

Bucket IndexProblem::bucket() const {
  return Bucket().add("batch", sizes_.batch).add("queries", sizes_.queries).add("keys", sizes_.keys);
}

Work IndexProblem::work() const {
  const auto columns = static_cast<double>(sizes_of(scenario_.batch).keys);
  const double row_bytes = variant_.depth * size_of(variant_.dtype) + 4;
  Work work;
  for (const auto& [count, queries, keys] : scenario_.batch) {
    const double seeing = std::min(queries, keys);
    const double pairs = scenario_.mask == MaskKind::none ? static_cast<double>(queries) * keys
                                                          : seeing * (keys - (seeing - 1) / 2);
    const double rows = static_cast<double>(queries) * variant_.heads + (queries > 0 ? keys : 0);
    work.flops += 2 * pairs * count * variant_.heads * variant_.depth;
    work.bytes += count * (rows * row_bytes + 4 * (scenario_.fill ? queries * columns : pairs));
  }
  return work;
}

Selection IndexProblem::select(const Gpu& gpu, const Config& pins) const {
  Selection selection = select_among(families(), *this, gpu, pins);
  if (pins.find("family")) return selection;
  const std::string_view first = selection.candidates.front().word("family");
  if (first == kTcgen05Family.name) {
    refuse("the config \"{}\" fits only the unproven tcgen05 kernel; add family=tcgen05 to run it",
           pins.text());
  }
  if (first != kScalarFamily.name) return selection;
  if (gpu.arch == 100) {
    std::string reason = kTcgen05Family.obstacle(*this, gpu);
    if (reason.empty())
      reason = "tcgen05 runs only once tuning has checked it on this GPU, or if it is pinned";
    selection.rejections.push_back({std::string(kTcgen05Family.name), std::move(reason)});
  }
  selection.warning = fmt::format("fp8_index ({}) runs the slow scalar kernel, as {}", variant(),
                                  selection.rejections.back().reason);
  return selection;
}

jit::Source IndexProblem::source(const Gpu& gpu, const Config& config) const {
  return family_of(families(), config).source(*this, gpu, config);
}

std::unique_ptr<Launcher> IndexProblem::launcher(const Gpu& gpu, const Config& config,
                                                 const driver::Module& module) const {
  return family_of(families(), config).launcher(*this, gpu, config, module);
}

std::shared_ptr<const Problem> read_case(CaseReader& reader) {
  Variant v;
  v.dtype = reader.dtype("dtype", kElements, DType::e4m3);
  v.heads = reader.integer("heads", 1, kMaxHeads);
  v.depth = reader.integer("depth", 1, kMaxDepth);
  v.aligned = !reader.flag("unaligned") && v.depth * size_of(v.dtype) % 16 == 0;
  // Dense keys are ragged ones of equal lengths.
  if (reader.choice("layout", {"ragged", "paged", "dense"}) == 1) {
    v.page = reader.integer("page", 1, kMaxKeys, 64);
  } else if (reader.has("page")) {
    refuse("page is given, but layout is not paged; drop it, or add \"layout\": \"paged\"");
  }
  Scenario scenario{reader.batch("batch"),
                    static_cast<MaskKind>(reader.choice("mask", {kMasks[0], kMasks[1], kMasks[2]})),
                    reader.flag("fill")};
  check_batch(scenario.batch);
  scenario.max_keys = read_max_keys(reader, scenario.batch, kMaxKeys);
  return std::make_shared<IndexProblem>(v, std::move(scenario));
}

void IndexProblem::write_case(nlohmann::ordered_json& object) const {
  object["dtype"] = to_string(variant_.dtype);
  object["heads"] = variant_.heads;
  object["depth"] = variant_.depth;
  object["mask"] = kMasks.at(static_cast<std::size_t>(scenario_.mask));
  object["layout"] = variant_.page != 0 ? "paged" : "ragged";
  if (variant_.page != 0) object["page"] = variant_.page;
  if (scenario_.fill) object["fill"] = true;
  if (!variant_.aligned) object["unaligned"] = true;
  if (scenario_.max_keys > longest_keys(scenario_.batch)) object["max_keys"] = scenario_.max_keys;
  object["batch"] = write_batch(scenario_.batch);
}

}  // namespace hotforge::indexer

namespace hotforge {

template <>
Signature Operation<Fp8IndexArgs>::signature(const Fp8IndexArgs& args) {
  const indexer::Call call = indexer::check_call(args);
  const indexer::Variant& v = call.variant;
  const indexer::Sizes sizes = indexer::rounded(call.sizes);
  return {std::int64_t(v.dtype),   v.heads,     v.depth,       v.page,
          std::int64_t{v.aligned}, sizes.batch, sizes.queries, sizes.keys};
}

template <>
std::shared_ptr<const Problem> Operation<Fp8IndexArgs>::problem(const Fp8IndexArgs& args) {
  using indexer::MaskKind;
  const auto [variant, sizes, params] = indexer::check_call(args);
  const BatchGroup group{std::max(params.batch, 1), static_cast<int>(sizes.queries),
                         static_cast<int>(sizes.keys)};
  const MaskKind mask = args.key_starts || args.key_ends ? MaskKind::range
                        : args.causal                    ? MaskKind::causal
                                                         : MaskKind::none;
  // Each token's row of scores is as long as the longest sequence.
  const KeyRoom room{.keys = std::int64_t{params.pages} * params.page,
                     .bytes_each = variant.depth * size_of(variant.dtype) + 4 + 4 * sizes.queries,
                     .padded = true};
  return std::make_shared<indexer::IndexProblem>(
      variant, indexer::Scenario{likely_lengths({group}, room), mask, params.fill, group.keys});
}

template <>
void Operation<Fp8IndexArgs>::visit_tensors(const Fp8IndexArgs& args, void* state, TensorVisitor visit) {
  indexer::for_each_tensor(args,
                           [&](std::string_view name, const Tensor& tensor) { visit(state, name, tensor); });
}

}  // namespace hotforge
