"""One exception class for each kind of C++ error."""


class Error(Exception):
    """The base of all hotforge's errors. The message names the argument, its value and the fix."""


class InvalidArgumentError(Error, ValueError):
    """A bad argument, pin, variable or input file. Nothing was launched."""


class UnavailableError(Error, RuntimeError):
    """The driver, a GPU or NVRTC is missing or too old."""


class CompileError(Error, RuntimeError):
    """NVRTC rejected a kernel or a functor."""


class NotCachedError(Error, RuntimeError):
    """Frozen mode met a kernel that no cache holds."""


class CudaError(Error, RuntimeError):
    """A driver call failed."""


class OutOfMemoryError(Error, RuntimeError):
    """The GPU has too little free memory."""


class CacheError(Error, RuntimeError):
    """An explicit cache command failed."""


__all__ = ["CacheError", "CompileError", "CudaError", "Error", "InvalidArgumentError", "NotCachedError"]
__all__ += ["OutOfMemoryError", "UnavailableError"]
