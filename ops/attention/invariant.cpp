// The batch-invariant family. A sequence's own query count chooses its kernel, and nothing that shapes a sum
// depends on the batch or can be tuned: up to 16 queries decode with fixed cuts, and more are never cut.
#include <algorithm>

#include "framework/views.h"
#include "ops/attention/operation.h"

namespace hotforge::attention {
namespace {

struct Choice {
  const AttentionFamily* family = nullptr;
  Config config;
};

// Plans are shared by windows and chunks of about one size, so the exact size must not choose a config.
Mask typical(const Mask& mask) {
  const auto span =
      static_cast<int>(std::min<std::int64_t>(Bucket::round(reach_of(mask).span()), kMaxLength));
  return transform(mask, [&](const Mask::Node& node) {
    if (node.kind == Mask::Kind::window) return Mask::window(span - 1, span == 0 ? 1 : 0);
    return node.kind == Mask::Kind::chunked ? Mask::chunked(std::max(span, 1), node.first) : mask_of(node);
  });
}

// The default of the first of the families that applies, for one batch that stands for all.
Choice choose(const Families& families, AttentionProblem problem, BatchGroup batch, int partitions,
              const Gpu& gpu) {
  problem.mask = typical(problem.mask);
  problem.batch = {{batch}};
  problem.partitions = partitions;
  problem = kOperation.with_sizes(problem);
  Selector selector(gpu, {});
  for (const AttentionFamily* family : families) selector.offer(*family, problem);
  const Config config = selector.finish(kOperation.variant_of(problem)).candidates.front();
  return {*std::ranges::find(families, config.word("family"), &AttentionFamily::name), config};
}

Choice for_tokens(const AttentionProblem& problem, const Gpu& gpu) {
  return choose({&kDecode}, problem, {64, 1, 4096}, 0, gpu);
}

Choice for_prompts(const AttentionProblem& problem, const Gpu& gpu) {
  return choose({&kFa3, &kFa2}, problem, {4, 4096, 4096}, 1, gpu);
}

// One program holds both kernels.
void source(const AttentionProblem& problem, const Gpu& gpu, const Config& /*config*/, SourceWriter& writer) {
  const auto write = [&](const Choice& choice) {
    kOperation.write_kernel(*choice.family, problem, gpu, choice.config, writer);
  };
  write(for_prompts(problem, gpu));
  if (decode_obstacle(problem).empty()) write(for_tokens(problem, gpu));
}

Launch<Call> load(const AttentionProblem& problem, const Gpu& gpu, const Config& /*config*/,
                  const driver::Module& module) {
  const auto loaded = [&](const Choice& choice) {
    return choice.family->load(problem, gpu, choice.config, module);
  };
  Launch<Call> prompts = loaded(for_prompts(problem, gpu));
  if (!decode_obstacle(problem).empty()) return prompts;
  const Launch<Call> tokens = loaded(for_tokens(problem, gpu));
  const auto run = [=](Call call, Stream stream, std::byte* workspace) {
    call.most_queries = kDecodeQueries;
    tokens.run(call, stream, workspace);
    // By the shapes, since a caller's bound may be too low.
    if (from_end(call.args.q, 3) <= kDecodeQueries) return;
    call.fewest_queries = kDecodeQueries + 1;
    prompts.run(call, stream, workspace);
  };
  return {run, std::max(tokens.workspace_bytes, prompts.workspace_bytes)};
}

}  // namespace

const AttentionFamily kInvariant{
    .name = "invariant",
    .architectures = {"cp.async", 80},
    .obstacle = prefill_obstacle,
    .source = source,
    .load = load,
};

}  // namespace hotforge::attention
