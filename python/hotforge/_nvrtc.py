"""Tells the library where this Python's NVRTC wheels are."""

import os
import sys


def hint_wheels() -> None:
    """A variable, since the `hotforge` program must search the same places."""
    folders = (os.path.abspath(entry) for entry in sys.path if os.path.isdir(os.path.join(entry, "nvidia")))
    os.environ["HOTFORGE_SITE_PACKAGES"] = os.pathsep.join(folders)
