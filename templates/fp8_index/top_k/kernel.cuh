// The top-k kernel, over the indexer's tokens.
#pragma once

#include "templates/fp8_index/top_k/params.cuh"
#include "templates/top_k/kernel.cuh"

namespace hotforge::indexer::selection {

using Params = SelectionParams;
using Settings = topk::Settings;
template <class T>
using Kernel = topk::Kernel<T>;

}  // namespace hotforge::indexer::selection
