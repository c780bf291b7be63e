// Small config.json texts, and what a workload made from one holds.
#pragma once

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "hotforge/workload.h"
#include "tests/support/host.h"

namespace hotforge::testing {

using Json = nlohmann::ordered_json;
using Lines = std::vector<std::string>;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

inline const std::string kLlama = R"("model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336,
  "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072, "torch_dtype": "bfloat16")";
inline const std::string kQwen3 =
    R"("model_type": "qwen3_moe", "hidden_size": 4096, "head_dim": 128, "num_attention_heads": 64,
  "num_key_value_heads": 4, "intermediate_size": 12288, "moe_intermediate_size": 1536, "sliding_window": null)";
inline const std::string kNvfp4 =
    R"(, "quantization_config": {"quant_algo": "NVFP4", "quant_method": "modelopt"})";

inline const std::string kGemma4 =
    R"("model_type": "gemma4_text", "num_attention_heads": 8, "num_key_value_heads": 4,
  "sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0)";

inline Workload model(const std::string& keys, const ModelOptions& options = {}) {
  return Workload::parse("{" + keys + "}", options);
}

inline Json cases_of(const Workload& workload) { return Json::parse(workload.text())["cases"]; }

// A line for each kind of call.
inline Lines kinds(const Workload& workload) {
  Lines lines;
  for (const Json& item : cases_of(workload)) {
    if (!item.contains("limits")) continue;
    const auto text = [&](const char* key) {
      return item[key].is_string() ? item[key].get<std::string>() : item[key].dump();
    };
    std::string line =
        item["op"] == "fp4_gemv"           ? fmt::format("gemv {}x{}", text("n"), text("k"))
        : item["op"] == "latent_attention" ? "latent " + text("heads")
        : item["op"] == "top_k"            ? "top " + text("k")
        : item["op"] == "fp8_index"
            ? fmt::format("index {}x{} {}", text("heads"), text("depth"), text("layout"))
            : fmt::format("{}/{}x{} {}", text("heads"), text("kv_heads"), text("depth"), text("mask"));
    for (const char* key :
         {"v_depth", "window", "chunk", "softcap", "sink", "kv_dtype", "q_dtype", "top_k"}) {
      if (item.contains(key)) line += fmt::format(" {}={}", key, text(key));
    }
    lines.push_back(line);
  }
  return lines;
}

// The first case of each kind of call has this at `pointer`, such as "/limits/keys".
inline std::vector<Json> each(const Workload& workload, const std::string& pointer) {
  std::vector<Json> values;
  for (const Json& item : cases_of(workload)) {
    if (item.contains("limits")) values.push_back(item.value(Json::json_pointer(pointer), Json()));
  }
  return values;
}

}  // namespace hotforge::testing
