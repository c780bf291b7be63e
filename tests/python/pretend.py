"""A tensor library whose tensors claim to be on a GPU, for tests that launch nothing."""

import ctypes
import math

CODES = {
    "int32": (0, 32),
    "uint8": (1, 8),
    "float16": (2, 16),
    "float32": (2, 32),
    "float64": (2, 64),
    "bfloat16": (4, 16),
    "bool": (6, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e5m2": (12, 8),
}
CUDA = 2


class DLManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
CAPSULE_NAME = b"dltensor"


class Tensor:
    next_address = 1 << 40

    def __init__(self, *shape, dtype="bfloat16", strides=None, device=0, byte_offset=0):
        def array(values):
            return None if values is None else (ctypes.c_int64 * len(values))(*values)

        self.dtype = dtype
        self.streams = []
        address = Tensor.next_address
        Tensor.next_address += (math.prod(shape) // 256 + 1) * 4096
        self._struct = DLManagedTensor(
            address, CUDA, device, len(shape), *CODES[dtype], 1, array(shape), array(strides), byte_offset
        )

    def __dlpack_device__(self):
        return CUDA, self._struct.device_id

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        self.capsule = new_capsule(ctypes.addressof(self._struct), CAPSULE_NAME, None)
        return self.capsule


def claim_gpu(export):
    """Wraps TorchAdapter.export, so that the CPU tensors that it exports claim to be on a GPU too."""
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )

    def claiming(*arguments):
        capsule = export(*arguments)
        DLManagedTensor.from_address(pointer(capsule, CAPSULE_NAME)).device_type = CUDA
        return capsule

    return claiming
