// The naive family, which takes every problem and gives the tuner its reference.
#include "templates/attention/naive/naive.cuh"

#include "ops/attention/operation.h"

namespace hotforge::attention {
namespace {

Launch<Call> load(const AttentionProblem& /*problem*/, const Gpu& /*gpu*/, const Config& /*config*/,
                  const driver::Module& module) {
  return {[kernel = module.kernel(kNaive.kernel.entry)](const Call& call, Stream stream,
                                                        std::byte* /*workspace*/) {
    AttentionParams params{};
    fill_params(call, params);
    const i64 threads = naive::thread_count(params, call.variant.heads, call.variant.value_depth);
    const auto blocks = static_cast<u32>(least<i64>(ceil_div<i64>(threads, naive::kThreads), 1 << 30));
    kernel.launch({.blocks = {blocks, 1, 1}, .threads = naive::kThreads}, stream, &params);
  }};
}

}  // namespace

const AttentionFamily kNaive{
    .name = "naive",
    .kernel = {"templates/attention/naive/kernel.cuh", "hotforge::attention::naive", "attention_naive"},
    .load = load,
};

}  // namespace hotforge::attention
