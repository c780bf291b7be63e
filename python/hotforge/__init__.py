"""GPU kernels that are written, compiled, tuned and cached at run time."""

import os
import sys
from typing import TYPE_CHECKING

from hotforge import _errors, _masks, _native, _operations, _runtime, _tools
from hotforge._errors import *
from hotforge._masks import *
from hotforge._operations import *
from hotforge._runtime import *
from hotforge._tools import *

__version__ = _native.version

# Type checkers follow the imports above, but cannot evaluate this.
if not TYPE_CHECKING:
    __all__ = [name for each in (_errors, _masks, _operations, _runtime, _tools) for name in each.__all__]

# Where this Python's NVRTC wheels are. It is a variable, as the `hotforge` program must search there too.
os.environ["HOTFORGE_SITE_PACKAGES"] = os.pathsep.join(
    os.path.abspath(entry) for entry in sys.path if os.path.isdir(os.path.join(entry, "nvidia"))
)
