// The steps of read_model(), a file each. Each adds to the model, or names in it what is not covered.
#pragma once

#include "runtime/workload/model/layers.h"

namespace hotforge::workload {

/// Names the types, keys and masks that the other steps do not know.
void note_unknowns(const Checkpoint& checkpoint, Model& model);

/// The dtypes, layout and limits, from the flags or else as the engine picks them.
void read_serving(const Checkpoint& checkpoint, Model& model);

/// The distinct attention calls of the layers, as the engine makes them, each with its page.
void read_calls(const Checkpoint& checkpoint, const std::vector<DecoderLayer>& layers, Model& model);

/// Whether the tokens of an image see each other.
Model::Images images_of(const Checkpoint& checkpoint);

void read_latent(const Checkpoint& checkpoint, const std::vector<DecoderLayer>& layers, Model& model);

void read_tower(const Checkpoint& checkpoint, Model& model);

void read_matrices(const Checkpoint& checkpoint, const std::vector<DecoderLayer>& layers, Model& model);

}  // namespace hotforge::workload
