"""What an operation's case builder hands to the runner."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Case = dict[str, Any]
Call = Callable[[], Any]
Calls = Sequence[Call]

ROTATION_BYTES = 256 << 20
MOST_HELD_BYTES = 16 << 30


def copies_for(read_bytes: int, held_bytes: int = 1) -> int:
    """How many sets of inputs it takes to keep what a call reads out of the L2 cache.

    `held_bytes` is the size of a set, for calls that read only a part of it.
    """
    return max(min(math.ceil(ROTATION_BYTES / read_bytes), MOST_HELD_BYTES // held_bytes, 64), 2)


class WrongResultError(Exception):
    """An output differs from the reference by more than is allowed."""


class UnavailableError(Exception):
    """An implementation is not there to be timed. That is noted, and is not a failure."""


@dataclass
class Entry:
    """One implementation, checked and ready to be timed."""

    # One capturable call for each set of inputs.
    calls: Calls
    # Stored beside the time.
    facts: dict[str, Any] = field(default_factory=dict)


def checked(calls: Calls, check: Callable[[Any], dict[str, Any]]) -> Entry:
    """An entry whose first call's result has passed `check`."""
    return Entry(calls, check(calls[0]()))


@dataclass
class Trial:
    """The least that a call must do, and who can do it."""

    flops: int
    bytes: int
    # It takes the keywords `config` and `runtime` of hotforge's calls.
    ours: Callable[..., Entry]
    # Each is called only if it is to be timed, and may fail alone.
    peers: dict[str, Callable[[], Entry]]


@dataclass(frozen=True)
class Request:
    """How cases are to be measured."""

    # The implementations to time; all of them if it is empty.
    only: Sequence[str] = ()
    # Pins for hotforge.
    config: str | None = None
    samples: int = 5
    # A cache file with tunings. hotforge is timed with it too, under the name "tuned".
    tuned: Path | None = None

    def wants(self, name: str) -> bool:
        return not self.only or name in self.only
