// The host side of the wgmma and tcgen05 indexers, which differ only in their consumers.
#pragma once

#include "driver/tensor_map.h"
#include "ops/fp8_index/operation.h"
#include "templates/fp8_index/common/layout.cuh"

namespace hotforge::indexer {

/// For a config that names its family.
Layout layout_of(const Variant& variant, const Config& config);

/// One box is a consumer's columns, in the order of Layout::token_of and head_of.
driver::TensorMapSpec query_map(const Layout& layout, const IndexParams& p);
driver::TensorMapSpec key_map(const Layout& layout, const IndexParams& p);

}  // namespace hotforge::indexer
