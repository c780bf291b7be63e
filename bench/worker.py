"""Measures cases in a process of their own, since a kernel can fault, hang or end the process."""

import collections
import contextlib
import multiprocessing
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

from bench.cases import known_to_hotforge
from bench.results import Record
from bench.trial import Case, Request

# The longest that one implementation may take to compile and be checked, or a case to be timed.
STEP_SECONDS = 90
# Each new process costs seconds, so an implementation that has lost this many is left out of later cases.
MOST_LOSSES = 3


class ProcessLostError(Exception):
    """The measuring process ended or stopped answering."""


@contextlib.contextmanager
def untuned() -> Iterator[None]:
    """Gives the processes that start within it an empty cache, which holds no tunings."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        os.environ.update(HOTFORGE_CACHE=f"{folder}/kernels.db", HOTFORGE_SHIPPED="", HOTFORGE_MODE="compile")
        yield


def _compile_ahead(cases: list[Case], config: str | None) -> None:
    """Compiles hotforge's kernels on all cores, which is quicker than one at a time as cases need them."""
    import hotforge

    try:
        if known := known_to_hotforge(cases):
            hotforge.prewarm({"version": 1, "cases": known}, tune=False, config=config)
    except hotforge.Error as error:
        print(f"Kernels were not compiled ahead: {error}", file=sys.stderr)


def serve(pipe: Connection, cases: list[Case], request: Request) -> None:
    """Sends the machine's facts. Then, for each case that it is sent, who is running, and the record."""
    ahead = cases if request.wants("hotforge") else []
    compiler = threading.Thread(target=_compile_ahead, args=(ahead, request.config))
    compiler.start()
    # Imported late, so that the kernels compile while torch loads.
    from bench import measure

    facts = measure.start()
    compiler.join()
    pipe.send(facts)
    try:
        while True:
            case, settled = pipe.recv()
            pipe.send(measure.measure(case, request, settled, pipe.send))
    except measure.GpuFaultError:
        # An orderly exit would call into CUDA again.
        os._exit(1)


class Worker:
    def __init__(self, cases: list[Case], request: Request) -> None:
        """`cases` are those to compile ahead."""
        self._arguments = cases, request
        self._losses: collections.Counter[str] = collections.Counter()
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(theirs, *self._arguments), daemon=True)
        self._process.start()
        theirs.close()
        self.facts: Record = self._receive(None)

    def _receive(self, seconds: float | None) -> Any:
        try:
            if self._pipe.poll(seconds):
                return self._pipe.recv()
            reason = f"gave no answer in {seconds} s"
        except (EOFError, ConnectionError):
            reason = "ended; see the messages above"
        self.close()
        raise ProcessLostError(f"the measuring process {reason}")

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def measure(self, case: Case) -> Record:
        """If an implementation loses the process, the case is measured in a new one without it."""
        settled = {
            name: {"error": f"left out after losing {count} processes"}
            for name, count in self._losses.items()
            if count >= MOST_LOSSES
        }
        while True:
            if not self._process.is_alive():
                self._start()
            self._pipe.send((case, settled))
            running = ""
            try:
                while isinstance(message := self._receive(STEP_SECONDS), str):
                    running = message
                return dict(message)
            except ProcessLostError as error:
                if not running:
                    return {"times": {"hotforge": {"error": str(error)}}}
                settled[running] = {"error": str(error)}
                self._losses[running] += 1
