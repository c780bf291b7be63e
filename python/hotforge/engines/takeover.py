"""What hotforge takes over in one worker of an engine, whichever engine that is."""

import itertools
import json
import logging
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

import hotforge
from hotforge.engines.cases import Case

# These are raised before anything is launched, so the engine's own kernel can still take the call.
REFUSALS = (
    hotforge.InvalidArgumentError,
    hotforge.NotCachedError,
    hotforge.UnavailableError,
    hotforge.CompileError,
)


@dataclass
class Kind:
    """The calls that some layers make alike."""

    description: str
    cases: list[Case]
    # Whether all its kernels are loaded, and if they could not be, why.
    ready: bool = False
    fault: str = ""


def first_obstacle(reasons: dict[str, Any]) -> str:
    """The first reason that holds, or an empty string."""
    return next((reason for reason, holds in reasons.items() if holds), "")


def gpu_obstacle(device: torch.device) -> str:
    """Why no layer is taken on this GPU, or an empty string."""
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) != (9, 0):
        return (
            f"hotforge has been timed against the engine's kernels only on SM90, and this is SM{major}{minor}"
        )
    return ""


class Takeover:
    """Layers are offered or left during start-up. A layer runs hotforge's kernels once its kind is ready."""

    def __init__(self, device: torch.device, logger: logging.Logger) -> None:
        self.device = device
        # For all calls and graphs, since an engine runs its attention layers one after another.
        self.workspace: torch.Tensor | None = None
        self._by_stream: dict[int, torch.Tensor] = {}
        self._spares: list[torch.Tensor] = []
        self._outgrown: list[torch.Tensor | None] = []
        self._workspace_bytes = self._wanted_bytes = 0
        self._logger = logger
        self._kinds: dict[str, Kind] = {}
        self._pending: list[Kind] = []
        self._layers: dict[str, Kind | str] = {}
        self._declined: set[str] = set()
        self._kernels = self._compiled = 0
        self._seconds = 0.0

    def offer(self, layer: str, description: str, cases: list[Case]) -> Kind:
        """`cases` must cover every call that the layer can make."""
        key = json.dumps(cases)
        if key not in self._kinds:
            self._kinds[key] = Kind(description, cases)
            self._pending.append(self._kinds[key])
        self._layers[layer] = self._kinds[key]
        return self._kinds[key]

    def leave(self, layer: str, reason: str) -> None:
        self._layers[layer] = reason

    def knows(self, layer: str) -> bool:
        return layer in self._layers

    def load(self) -> None:
        """Loads the kernels of the kinds offered since last time."""
        if self._pending:
            pending, self._pending = self._pending, []
            start = time.perf_counter()
            self._load(pending)
            self._seconds += time.perf_counter() - start

    def prepare(self) -> None:
        """Also makes the workspace.

        Call it outside a capture, and outside any memory pool that the engine may discard: the workspace
        holds counters, which must stay zero between launches.
        """
        self.load()
        if self._wanted_bytes > self._workspace_bytes:
            # A graph may hold the old ones' addresses.
            self._outgrown += [self.workspace, *self._by_stream.values()]
            self._workspace_bytes, self._by_stream, self._spares = self._wanted_bytes, {}, []
            self.workspace = self._new_workspace()
            # The engine may make its first call on another stream.
            torch.cuda.synchronize(self.device)

    def stream_workspace(self) -> torch.Tensor | None:
        """For layers that an engine may run side by side. None leaves a call to the runtime's scratch."""
        stream = torch.cuda.current_stream(self.device).cuda_stream
        if stream not in self._by_stream and self._workspace_bytes:
            if not torch.cuda.is_current_stream_capturing():
                self._by_stream[stream] = self._new_workspace()
                # An engine may warm up on one stream and capture on another, where none can be made.
                self._spares = self._spares or [self._new_workspace()]
            elif self._spares:
                self._by_stream[stream] = self._spares.pop()
        return self._by_stream.get(stream)

    def _new_workspace(self) -> torch.Tensor:
        return torch.zeros(self._workspace_bytes, dtype=torch.uint8, device=self.device)

    def _load(self, kinds: list[Kind]) -> None:
        # Kinds take turns, so that a tuning budget reaches them all.
        cases = [
            case for turn in itertools.zip_longest(*(kind.cases for kind in kinds)) for case in turn if case
        ]
        try:
            report = hotforge.preload({"version": 1, "cases": cases}, device=self.device.index)
        except REFUSALS as error:
            if len(kinds) == 1:
                kinds[0].fault = str(error)
            else:
                for kind in kinds:
                    self._load([kind])
            return
        self._wanted_bytes = max(self._wanted_bytes, report.workspace_bytes)
        self._kernels += report.kernels
        self._compiled += report.compiled
        for kind in kinds:
            kind.ready = True

    def decline(self, reason: object) -> None:
        """Says, once for each reason, that a call of a layer that was taken goes to the engine's kernel."""
        # A reason may quote sizes, which change from call to call.
        words = "".join(letter for letter in str(reason) if not letter.isdigit())
        if words not in self._declined:
            self._declined.add(words)
            self._logger.warning("hotforge leaves some calls to the engine: %s", reason)

    def report(self, quiet: bool = False) -> None:
        """Logs what was taken, and why the rest was not. A quiet worker logs only its faults."""
        lines: Counter[tuple[int, str, str]] = Counter()
        for outcome in self._layers.values():
            if isinstance(outcome, str):
                lines[logging.INFO, "leaves", outcome] += 1
            elif outcome.ready:
                lines[logging.INFO, "takes", outcome.description] += 1
            else:
                lines[logging.WARNING, "leaves", f"{outcome.description}: {outcome.fault}"] += 1
        for (level, verb, text), count in lines.items():
            if level > logging.INFO or not quiet:
                self._logger.log(level, "hotforge %s %d layer%s: %s", verb, count, "s" * (count != 1), text)
        if not quiet:
            megabytes = self._workspace_bytes / 2**20
            message = "hotforge loaded %d kernels in %.1f s, compiling %d, with a workspace of %.0f MiB"
            self._logger.info(message, self._kernels, self._seconds, self._compiled, megabytes)
