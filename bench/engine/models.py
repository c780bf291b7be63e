"""Real models' shapes, as configs of dense layers that vLLM fills with random weights."""

import json
from pathlib import Path
from typing import Any

Config = dict[str, Any]

COMMON: Config = {
    "vocab_size": 32000,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
_QWEN3_8B: Config = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
# One rank's share of eight.
_DEEPSEEK_V3: Config = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "intermediate_size": 2304,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1000,
}
_NVFP4: Config = {
    "quant_method": "modelopt",
    "quant_algo": "W4A16_NVFP4",
    "group_size": 16,
    "ignore": ["lm_head"],
}

MODELS: dict[str, Config] = {
    "qwen3": _QWEN3_8B,
    "qwen3-nvfp4": _QWEN3_8B | {"quantization_config": _NVFP4},
    "deepseek-v3": _DEEPSEEK_V3,
    "deepseek-v3.2": _DEEPSEEK_V3
    | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
    | {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048},
    # gpt-oss's attention, on an architecture that can do without experts.
    "window-sinks": {
        "architectures": ["LagunaForCausalLM"],
        "model_type": "laguna",
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "swa_attention_sink_enabled": True,
    },
}


# Small models with written weights: checkpoint.py.
CHECKPOINTS = ("nvfp4-modelopt", "nvfp4-compressed-tensors")


def write_config(name: str, layers: int, folder: Path) -> None:
    config = COMMON | MODELS[name] | {"num_hidden_layers": layers}
    if "sliding_window" in config:
        config["layer_types"] = [("sliding_attention", "full_attention")[i % 2] for i in range(layers)]
        config["mlp_only_layers"] = list(range(layers))
    (folder / "config.json").write_text(json.dumps(config))
