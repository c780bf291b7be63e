// The scalar family, which takes every problem and gives the tuner its reference.
#include "templates/fp8_index/scalar/scalar.cuh"

#include "ops/fp8_index/selection.h"

namespace hotforge::indexer {
namespace {

Launch<Call> load(const IndexProblem& problem, const Gpu& gpu, const Config& /*config*/,
                  const driver::Module& module) {
  const driver::Kernel kernel = module.kernel(kScalar.kernel.entry);
  const unsigned blocks = gpu.sms * std::max(kernel.blocks_per_sm(scalar::kThreads), 1);
  const auto score = [=](const Call& call, Stream stream, std::byte* /*workspace*/) {
    kernel.launch({.blocks = {blocks, 1, 1}, .threads = scalar::kThreads}, stream, &call.params);
  };
  return with_selection(problem, gpu, module, {score});
}

}  // namespace

const IndexFamily kScalar{
    .name = "scalar",
    .kernel = {"templates/fp8_index/scalar/kernel.cuh", "hotforge::indexer::scalar", "fp8_index_scalar"},
    .source = write_selection,
    .load = load,
};

}  // namespace hotforge::indexer
