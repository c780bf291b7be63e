#include "ops/fp8_index/selection.h"

#include "ops/top_k/operation.h"

namespace hotforge::indexer {
namespace {

constexpr KernelName kKernel{"templates/fp8_index/top_k/kernel.cuh", "hotforge::indexer::selection",
                             "fp8_index_top_k"};

// Few sizes, as each is a kernel of its own: preloading takes a kernel's workspace from one of its plans.
std::int64_t scratch_scores(const Sizes& sizes) {
  const std::int64_t tokens = std::min<std::int64_t>(sizes.batch * sizes.queries, kMaxTokens);
  const std::int64_t wanted = tokens * std::max<std::int64_t>(sizes.keys, 32);
  for (const std::int64_t bytes : {8 << 20, 64 << 20}) {
    if (4 * wanted <= bytes) return bytes / 4;
  }
  return kMostScratchBytes / 4;
}

// A turn's top-k, which takes its default config.
topk::TopKProblem turn_of(const IndexProblem& problem) {
  const Sizes& sizes = problem.sizes;
  // Shorter rows would only make more kernels to compile.
  const std::int64_t keys = std::clamp<std::int64_t>(sizes.keys, 16384, kMaxRankedKeys);
  const std::int64_t rows = std::min(sizes.batch * sizes.queries, kMostScratchBytes / 4 / keys);
  return {.variant = {problem.variant.room}, .sizes = {rows, keys}};
}

Config config_of(const topk::TopKProblem& turn, const Gpu& gpu) {
  return topk::kHistogram.candidates(turn, gpu, {}).front();
}

}  // namespace

void write_selection(const IndexProblem& problem, const Gpu& gpu, const Config& /*config*/,
                     SourceWriter& writer) {
  if (problem.variant.room == 0) return;
  Family<topk::TopKProblem> family = topk::kHistogram;
  family.kernel = kKernel;
  const topk::TopKProblem turn = turn_of(problem);
  topk::kOperation.write_kernel(family, turn, gpu, config_of(turn, gpu), writer);
  writer.constant("int", "kScratchScores", std::to_string(scratch_scores(problem.sizes)));
}

Launch<Call> with_selection(const IndexProblem& problem, const Gpu& gpu, const driver::Module& module,
                            Launch<Call> scoring) {
  if (problem.variant.room == 0) return scoring;
  const topk::TopKProblem turn = turn_of(problem);
  const topk::RowLauncher select(turn.variant, config_of(turn, gpu), module, kKernel.entry);
  const std::size_t scores = scratch_scores(problem.sizes);
  return {[=, score = std::move(scoring.run)](const Call& call, Stream stream, std::byte* workspace) {
            const std::span scratch(reinterpret_cast<float*>(workspace + kCounterBytes), scores);
            for_each_turn(call, scratch, [&](const SelectionParams& params) {
              if (params.index.columns != 0)
                score({.variant = call.variant, .params = params.index}, stream, nullptr);
              select(params.rows, stream, &params);
            });
          },
          kCounterBytes + 4 * scores};
}

}  // namespace hotforge::indexer
