"""Import this before SGLang. It makes SGLang's CUDA code see an H100 whose tensors are on the CPU."""

import contextlib
import importlib
import importlib.machinery
import os
import sys
from types import ModuleType, SimpleNamespace

os.environ |= {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1"}
os.environ |= {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "SGLANG_NUMA_BIND_V2": "0"}
os.environ |= {"SGLANG_IS_FLASHINFER_AVAILABLE": "0", "SGLANG_ENABLE_JIT_DEEPGEMM": "0"}
os.environ |= {
    "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",
}

import torch

# These must look for optional packages before the absent ones seem to be there.
import torch._dynamo
import transformers.modeling_utils
import transformers.processing_utils  # noqa: F401
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

# Compiled libraries, and packages that SGLang imports for other work than serving a dense model.
ABSENT = {"deep_gemm", "flashinfer", "sgl_fa3", "sgl_kernel", "tvm_ffi", "xgrammar"}
ABSENT |= {"IPython", "aiohttp", "blake3", "compressed_tensors", "gguf", "partial_json_parser"}
ABSENT |= {"sentencepiece", "setproctitle", "uvicorn"}


class Name(type):
    """Anything in an absent package. It can be a base class or a decorator."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return Name(name, (), {"__init__": lambda *arguments, **keywords: None})


class Absent(ModuleType):
    def __getattr__(self, name):
        return getattr(Name("", (), {}), name)

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return (
            importlib.machinery.ModuleSpec(name, cls, is_package=True)
            if name.split(".")[0] in ABSENT
            else None
        )

    @classmethod
    def create_module(cls, spec):
        return cls(spec.name)

    @staticmethod
    def exec_module(module):
        pass


class Idle(contextlib.nullcontext):
    """A stream, an event, or a scope for one."""

    device, device_index = torch.device("cpu"), 0

    def __init__(self, *arguments, **keywords):
        super().__init__(self)
        self.cuda_stream = id(self)

    def query(self, *arguments, **keywords):
        return True

    record = record_event = synchronize = wait = wait_event = wait_stream = query


class OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = {name: value for name, value in (keywords or {}).items() if name != "pin_memory"}
        if str(keywords.get("device")) not in ("None", "meta"):
            keywords["device"] = "cpu"
        if function is torch.Tensor.to:
            arguments = ["cpu" if isinstance(each, str | torch.device) else each for each in arguments]
        return function(*arguments, **keywords)


def _on_gloo(function):
    options = {"backend": "gloo", "pg_options": None, "device_id": None}
    return lambda *arguments, **keywords: function(*arguments, **keywords | options)


GPU = SimpleNamespace(major=9, minor=0, multi_processor_count=132, total_memory=80 << 30, is_integrated=False)
GPU.name = GPU.uuid = "NVIDIA H100"
ANSWERS = {
    "is_available": True,
    "device_count": 1,
    "get_device_capability": (9, 0),
    "get_device_name": GPU.name,
    "get_device_properties": GPU,
    "mem_get_info": (70 << 30, 80 << 30),
    "graph_pool_handle": (0, 1),
    "is_current_stream_capturing": False,
    **dict.fromkeys(["current_stream", "default_stream"], Idle()),
    **dict.fromkeys(["current_device", "memory_allocated", "memory_reserved", "max_memory_allocated"], 0),
    **dict.fromkeys(["empty_cache", "manual_seed_all", "set_device", "set_stream", "synchronize"]),
}
for name, answer in ANSWERS.items():
    setattr(torch.cuda, name, lambda *arguments, answer=answer, **keywords: answer)
for name in ("Event", "ExternalStream", "Stream", "StreamContext", "device", "stream"):
    setattr(torch.cuda, name, Idle)
for name in ("init_process_group", "new_group"):
    setattr(torch.distributed, name, _on_gloo(getattr(torch.distributed, name)))
torch.get_device_module = lambda device=None: torch.cuda
torch._C._cuda_getCurrentRawStream = lambda device: 0
torch.Tensor.cuda = torch.Tensor.pin_memory = torch.Tensor.record_stream = lambda self, *arguments: self
OnCpu().__enter__()
sys.meta_path.append(Absent)
# Pydantic needs a type that it knows here.
importlib.import_module("xgrammar").StructuralTag = dict
# Each release registers models that the tests' release of transformers has already.
CONFIG_MAPPING.register = lambda *arguments, **keywords: None
