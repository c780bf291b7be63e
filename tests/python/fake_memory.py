"""Memory that the fake driver knows as a GPU's, as a workspace must be."""

import ctypes


def _call(name, *values):
    address = ctypes.c_void_p()
    ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2(name.encode(), ctypes.byref(address), 0, 0, None)
    assert ctypes.CFUNCTYPE(ctypes.c_int)(address.value)(*values) == 0


def allocate(size):
    """Zeroed bytes on device 0, which the host can read too. They are never freed."""
    context, address = ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    _call("cuCtxPushCurrent", context)
    _call("cuMemAlloc", ctypes.byref(address), ctypes.c_size_t(size))
    _call("cuCtxPopCurrent", ctypes.byref(context))
    ctypes.memset(address, 0, size)
    return (ctypes.c_uint8 * size).from_address(address.value)
