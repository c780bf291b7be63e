"""Times graph replays. docs/performance.md gives the reason for each step."""

import math
import time

import torch

from bench.trial import Calls

REPLAY_US = 2000
LEAST_CALL_US = 0.2
PAUSE_SECONDS = 0.1
SUSTAINED_US = 1_000_000


class Replay:
    """A graph that goes round `calls` often enough to take REPLAY_US. Needs a current stream of its own."""

    def __init__(self, calls: Calls) -> None:
        # Compiling and planning happen here, outside the capture.
        calls[0]()
        rounds = 1
        while True:
            self._capture(calls, rounds)
            self._replay_us = self._time(1)
            if self._replay_us >= REPLAY_US:
                return
            if self._calls > REPLAY_US / LEAST_CALL_US:
                raise RuntimeError("the graph does no work; launch on torch's current stream")
            # A short graph's time includes its launch, so aim a little high.
            rounds = math.ceil(rounds * 1.1 * REPLAY_US / self._replay_us)

    def _capture(self, calls: Calls, rounds: int) -> None:
        # torch.cuda.graph would also empty the allocator's cache each time, which is slow.
        self._graph = torch.cuda.CUDAGraph()
        self._calls = rounds * len(calls)
        self._graph.capture_begin()
        try:
            for call in list(calls) * rounds:
                call()
        finally:
            self._graph.capture_end()

    def _time(self, replays: int) -> float:
        """Microseconds for some replays that follow a warm one with no gap."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph.replay()
        start.record()
        for _ in range(replays):
            self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000 / replays

    def sample(self) -> float:
        """Microseconds a call, on a rested GPU."""
        time.sleep(PAUSE_SECONDS)
        return self._time(1) / self._calls

    def sustained(self) -> float:
        """Microseconds a call, averaged over a second of steady load."""
        time.sleep(PAUSE_SECONDS)
        return self._time(math.ceil(SUSTAINED_US / self._replay_us)) / self._calls
