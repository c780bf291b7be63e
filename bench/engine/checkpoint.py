"""A small Qwen3 quantised to NVFP4 as the usual tools do it, in either convention of checkpoints."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from bench.engine import models

_HIDDEN, _INTERMEDIATE, _HEADS, _KV_HEADS, _DEPTH, _VOCABULARY = 1024, 2816, 16, 4, 128, 32000
# Those of one group are fused by engines, and so share a global scale.
_MATRICES = (
    {
        "self_attn.q_proj": _HEADS * _DEPTH,
        "self_attn.k_proj": _KV_HEADS * _DEPTH,
        "self_attn.v_proj": _KV_HEADS * _DEPTH,
    },
    {"self_attn.o_proj": _HIDDEN},
    {"mlp.gate_proj": _INTERMEDIATE, "mlp.up_proj": _INTERMEDIATE},
    {"mlp.down_proj": _HIDDEN},
)
_COLUMNS = (_HIDDEN, _HEADS * _DEPTH, _HIDDEN, _INTERMEDIATE)
_WEIGHTS = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "symmetric": True}
_COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "nvfp4-pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _WEIGHTS}},
    "ignore": ["lm_head"],
}


def _quantise(weights: torch.Tensor, global_scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = weights.unflatten(1, (-1, 16)) / global_scale
    scales = (blocks.abs().amax(-1) / 6).to(torch.float8_e4m3fn)
    values = (blocks / scales.float()[..., None]).flatten(1)
    midpoints = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    codes = (torch.bucketize(values.abs(), midpoints) + 8 * (values < 0)).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales


def write(convention: str, layers: int, folder: Path) -> None:
    torch.manual_seed(0)
    modelopt = convention == "nvfp4-modelopt"
    tensors = {
        "model.embed_tokens.weight": torch.randn(_VOCABULARY, _HIDDEN),
        "lm_head.weight": torch.randn(_VOCABULARY, _HIDDEN) * 2 / _HIDDEN**0.5,
        "model.norm.weight": torch.ones(_HIDDEN),
    }
    quantised: dict[str, torch.Tensor] = {}
    for layer in (f"model.layers.{index}" for index in range(layers)):
        tensors |= {
            f"{layer}.{name}_layernorm.weight": torch.ones(_HIDDEN) for name in ("input", "post_attention")
        }
        tensors |= {f"{layer}.self_attn.{name}_norm.weight": torch.full((_DEPTH,), 1.5) for name in "qk"}
        for group, k in zip(_MATRICES, _COLUMNS, strict=True):
            # Rows and columns differ in size, so that the blocks' scales do.
            fused = {
                name: torch.randn(n, k) * (torch.randn(n, 1) / 2 + torch.randn(k) / 2).exp()
                for name, n in group.items()
            }
            fused = {name: each / each.std() / k**0.5 for name, each in fused.items()}
            overall = torch.stack([each.abs().max() for each in fused.values()]).max() / (6 * 448)
            for name, weights in fused.items():
                codes, scales = _quantise(weights, overall)
                parts = {"weight": codes, "weight_scale_2": overall.clone()}
                parts = (
                    parts if modelopt else {"weight_packed": codes, "weight_global_scale": 1 / overall[None]}
                )
                quantised |= {
                    f"{layer}.{name}.{key}": part for key, part in (parts | {"weight_scale": scales}).items()
                }
    save_file(
        {name: each.bfloat16() for name, each in tensors.items()} | quantised, folder / "model.safetensors"
    )
    config = (
        models.COMMON | models.MODELS["qwen3-nvfp4"] | {"num_hidden_layers": layers, "hidden_size": _HIDDEN}
    )
    config |= {
        "intermediate_size": _INTERMEDIATE,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
    }
    (folder / "config.json").write_text(
        json.dumps(config if modelopt else config | {"quantization_config": _COMPRESSED})
    )
