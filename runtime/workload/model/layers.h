// The language model's layers, one by one.
#pragma once

#include <optional>
#include <vector>

#include "runtime/workload/model/checkpoint.h"

namespace hotforge::workload {

struct DecoderLayer {
  /// The model's keys, under this layer's own.
  Section keys;
  /// As `layer_types` spells it.
  std::string type;
  /// Nothing unless the layer has causal attention that is covered.
  std::optional<Model::Layer> attention;
};

/// Names in `uncovered` the attention that it cannot describe.
std::vector<DecoderLayer> read_layers(const Checkpoint& checkpoint, std::vector<std::string>& uncovered);

/// The window that the file sets, whichever layers use it; 0 if none.
int window_of(const Section& keys);

}  // namespace hotforge::workload
