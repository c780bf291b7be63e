// The top-k kernel in some configs, on the model of a GPU.
#pragma once

#include <span>

#include "templates/top_k/layout.cuh"

namespace hotforge::testing {

struct ModelKernel {
  topk::Settings settings;
  int room;
  /// Returns how many barriers the row took.
  int (*run)(const topk::Row& row, int k, unsigned seed);
};

/// Smaller than any real ones, so that short rows reach every path.
std::span<const ModelKernel> small_kernels();
/// Alone, and in a cluster.
std::span<const ModelKernel> real_kernels();

}  // namespace hotforge::testing
