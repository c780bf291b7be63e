"""Engines and hotforge both keep state in the process, so each start-up gets a forked one."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

_work = None


def _run():
    return _work()


def forked(function, *arguments, **environment):
    """Returns the function's result, or raises its error. The caller must not have used a runtime."""
    global _work

    def _work():
        os.environ.update({name: str(value) for name, value in environment.items()})
        return function(*arguments)

    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_run).result()


def own_process(test):
    @functools.wraps(test)
    def run(**fixtures):
        forked(lambda: test(**fixtures))

    return run
