"""A vLLM in a process of its own, so that two can take turns on one GPU."""

import contextlib
import multiprocessing
import os
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

Prompt = str | list[int]


@dataclass
class Answer:
    text: str
    tokens: list[int]
    # For each token, the log-probabilities of the likeliest ones. Empty unless they were asked for.
    choices: list[dict[int, float]]


def _generate(llm: Any, prompts: list[Prompt], new: int, logprobs: int | None) -> tuple[list[Answer], float]:
    from vllm import SamplingParams

    words = isinstance(prompts[0], str)
    sampling = SamplingParams(
        temperature=0, max_tokens=new, ignore_eos=True, detokenize=words, logprobs=logprobs
    )
    inputs = prompts if words else [{"prompt_token_ids": each} for each in prompts]
    start = time.perf_counter()
    results = llm.generate(inputs, sampling, use_tqdm=False)
    seconds = time.perf_counter() - start
    answers = []
    for output in (each.outputs[0] for each in results):
        choices = [{token: each.logprob for token, each in step.items()} for step in output.logprobs or ()]
        answers.append(Answer(output.text, list(output.token_ids), choices))
    return answers, seconds


def _serve(pipe: Connection, variables: dict[str, str], options: dict[str, Any]) -> None:
    os.environ.update(variables)
    from vllm import LLM

    llm = LLM(**options, worker_extension_cls="bench.engine.probe.Probe")
    if options.get("load_format") == "dummy":
        llm.collective_rpc("give_weights_real_scale")
    while request := pipe.recv():
        pipe.send(llm.collective_rpc(request)[0] if isinstance(request, str) else _generate(llm, *request))


class Server:
    """Starts in the background. `options` are those of vllm.LLM."""

    serve = staticmethod(_serve)

    def __init__(self, variables: dict[str, str], options: dict[str, Any]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=self.serve, args=(theirs, variables, options))
        self._process.start()
        theirs.close()

    def _ask(self, request: object) -> Any:
        try:
            self._pipe.send(request)
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise SystemExit("The engine stopped; its error is above") from None

    def probe(self, method: str) -> Any:
        return self._ask(method)

    def generate(
        self, prompts: list[Prompt], new: int, logprobs: int | None = None
    ) -> tuple[list[Answer], float]:
        """Greedy answers of `new` tokens, and the seconds that they took."""
        answers, seconds = self._ask((prompts, new, logprobs))
        return answers, seconds

    def close(self) -> None:
        # An engine that has failed has closed its end.
        with contextlib.suppress(ConnectionError):
            self._pipe.send(None)
        self._process.join()
