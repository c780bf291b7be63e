"""Import this before vLLM. It makes vLLM's CUDA platform see an H100 whose tensors are on the CPU."""

import os
import sys
from types import ModuleType

import torch
import torch._dynamo

os.environ |= {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_CONFIGURE_LOGGING": "0"}
# An FP8 layer would otherwise compile its quantiser for the CPU, which takes minutes.
torch._dynamo.config.disable = True

# The compiled modules, which need a driver and one release of PyTorch.
for name in ("_C_stable_libtorch", "_moe_C_stable_libtorch", "_qutlass_C", "_flashmla_C"):
    sys.modules[f"vllm.{name}"] = ModuleType(name)
sys.modules["vllm._flashmla_extension_C"] = ModuleType("_flashmla_extension_C")
for name in ("_vllm_fa2_C", "_vllm_fa3_C"):
    sys.modules[f"vllm.vllm_flash_attn.{name}"] = ModuleType(name)

torch.cuda.get_device_capability = lambda device=None: (9, 0)
torch.cuda.synchronize = lambda device=None: None

import vllm.platforms
import vllm.utils.platform_utils
import vllm.utils.torch_utils

# `import vllm` has already asked a platform about this.
vllm.utils.torch_utils.PIN_MEMORY = False
vllm.utils.platform_utils.is_pin_memory_available.cache_clear()

from vllm.platforms.cuda import NonNvmlCudaPlatform


class H100(NonNvmlCudaPlatform):
    dispatch_key = "CPU"

    @classmethod
    def get_device_name(cls, device_id=0):
        return "NVIDIA H100 80GB HBM3"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 80 << 30

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 132

    @classmethod
    def is_pin_memory_available(cls):
        return False


vllm.platforms._current_platform = H100()
# Importing the layers asks these.
for name in ("fp8", "block_fp8"):
    setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{name}", lambda capability: True)
