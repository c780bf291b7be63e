"""What DLPack leaves to each tensor library: its current stream, and allocation.

The native module asks for an adapter once for each tensor type. No library is imported here: a caller
who has its tensors has imported it already.
"""

import functools
import sys
from typing import Any, Protocol

from hotforge._errors import InvalidArgumentError

_DLPACK_CUDA_DEVICES = (2, 13)
# How __dlpack__ spells two streams. Its own 0 is reserved.
_DLPACK_NO_WAIT = -1
_DLPACK_LEGACY_STREAM = 1

_FLOAT_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}


class Tensor(Protocol):
    """Of any library that supports DLPack."""

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...


@functools.cache
def float_name(keyword: str, dtype: object) -> str:
    """The name that torch and NumPy share for an output dtype, given as text or as any library's dtype."""
    name = getattr(dtype, "__name__", str(dtype)).lower().removeprefix("torch.")
    name = _FLOAT_NAMES.get(name, name)
    if name not in _FLOAT_NAMES.values():
        raise InvalidArgumentError(f"{keyword} is {dtype!r}; use fp16, bf16 or fp32")
    return name


class Adapter:
    """Any library. Its streams are unknown, so a call runs on the legacy default one, and waits for it."""

    knows_streams = False

    def export(self, tensor: Any, stream: int) -> object:
        """A DLPack capsule whose contents are ready for work on `stream`."""
        if tensor.__dlpack_device__()[0] not in _DLPACK_CUDA_DEVICES:
            return tensor.__dlpack__()
        return tensor.__dlpack__(stream=stream or _DLPACK_LEGACY_STREAM)

    def hides_e4m3(self, tensor: Any) -> bool:
        """Whether `export` passes the tensor's e4m3 values off as uint8."""
        return False

    def current_stream(self, tensor: Any) -> int:
        return 0

    def empty(self, like: Any, shape: list[int], dtype: str | None, stream: int | None) -> object:
        """An uninitialised tensor on the device of `like`, or None if there is no way to make one."""
        if not hasattr(like, "__array_namespace__"):
            return None
        library = like.__array_namespace__()
        own_dtype = like.dtype if dtype is None else getattr(library, dtype)
        return library.empty(tuple(shape), dtype=own_dtype, device=like.device)


class TorchAdapter(Adapter):
    """With torch 2.11 or later, the native module calls only `empty`."""

    knows_streams = True

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self.gradients_enabled = torch.is_grad_enabled

    def export(self, tensor: Any, stream: int) -> object:
        # Unlike __dlpack__, this takes parameters, and tensors that are not on the current device.
        return self._torch.to_dlpack(tensor.view(self._torch.uint8) if self.hides_e4m3(tensor) else tensor)

    def hides_e4m3(self, tensor: Any) -> bool:
        # torch 2.8 exports no 8-bit floats.
        return tensor.dtype is self._torch.float8_e4m3fn

    def current_stream(self, tensor: Any) -> int:
        return self._torch.cuda.current_stream(tensor.device).cuda_stream if tensor.is_cuda else 0

    def empty(self, like: Any, shape: list[int], dtype: str | None, stream: int | None) -> object:
        if stream is not None:
            # The caching allocator hands out memory that is free only in one stream's order.
            cuda, device = self._torch.cuda, like.device
            with cuda.stream(cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)):
                return self.empty(like, shape, dtype, None)
        # torch parses separate sizes a microsecond faster than a list of them.
        if dtype is None:
            return like.new_empty(*shape)
        return like.new_empty(*shape, dtype=getattr(self._torch, dtype))


class CupyAdapter(Adapter):
    knows_streams = True

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def export(self, tensor: Any, stream: int) -> object:
        with tensor.device:
            return tensor.__dlpack__(stream=_DLPACK_NO_WAIT)

    def current_stream(self, tensor: Any) -> int:
        return int(self._cupy.cuda.get_current_stream(tensor.device.id).ptr)

    def empty(self, like: Any, shape: list[int], dtype: str | None, stream: int | None) -> object:
        # The memory pool keeps a free list for each stream.
        with like.device, self._stream(stream):
            return self._cupy.empty(shape, dtype or like.dtype)

    def _stream(self, handle: int | None) -> Any:
        cuda = self._cupy.cuda
        if handle is None:
            return cuda.get_current_stream()
        # CuPy 14 brought the first way, and warns of the second.
        if hasattr(cuda.Stream, "from_external"):
            return cuda.Stream.from_external(_Stream(handle))
        return cuda.ExternalStream(handle)


class _Stream:
    """A bare handle, in the form that libraries accept each other's streams."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


def adapter_for(tensor: object) -> Adapter:
    if (torch := sys.modules.get("torch")) and isinstance(tensor, torch.Tensor):
        return TorchAdapter(torch)
    if (cupy := sys.modules.get("cupy")) and isinstance(tensor, cupy.ndarray):
        return CupyAdapter(cupy)
    return Adapter()


def stream_handle(stream: Any) -> object:
    """The handle inside a stream object. Anything else comes back as it is, to be refused."""
    if hasattr(stream, "__cuda_stream__"):
        return stream.__cuda_stream__()[1]
    return getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
