"""GPU kernels that are written, compiled, tuned and cached at run time."""

import os
import sys
from typing import TYPE_CHECKING

from hotforge import _errors, _kernel, _masks, _native, _operations, _runtime, _tools
from hotforge._errors import *
from hotforge._kernel import *
from hotforge._masks import *
from hotforge._operations import *
from hotforge._runtime import *
from hotforge._tools import *

__version__ = _native.version

# Type checkers follow the imports above, but cannot evaluate this.
if not TYPE_CHECKING:
    _parts = _errors, _kernel, _masks, _operations, _runtime, _tools
    __all__ = [name for each in _parts for name in each.__all__]

# Where this Python's NVRTC wheels are. It is a variable, as the `hotforge` program must search there too.
os.environ["HOTFORGE_SITE_PACKAGES"] = os.pathsep.join(
    os.path.abspath(entry) for entry in sys.path if os.path.isdir(os.path.join(entry, "nvidia"))
)
