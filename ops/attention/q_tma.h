// The parts of q_tma that launchers use directly.
#pragma once

#include "hotforge/q_tma.h"

namespace hotforge::attention {

/// q_tma_layout without its checks.
QTmaLayout q_layout(const Tensor& q, const QTmaOptions& options);

/// Writes the descriptor to `map`, which is aligned to 128.
void encode_q(const Tensor& q, const QTmaLayout& layout, void* map);

}  // namespace hotforge::attention
