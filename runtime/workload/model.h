// Reads a Hugging Face config.json.
#pragma once

#include "framework/model.h"
#include "runtime/workload/json_file.h"

namespace hotforge::workload {

bool is_model_config(const Json& file);

/// `quantization` is the hf_quant_config.json beside the file, or null.
Model read_model(const Json& config, const Json& quantization, const ModelOptions& options);

}  // namespace hotforge::workload
