"""An SGLang in a process of its own, with the probe's methods in its scheduler."""

import json
import logging
import os
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from bench.engine import shadow
from bench.engine.server import Answer, Prompt, Server


def _shadow_attention() -> None:
    """Repeats each call that the plugin takes on FlashAttention-3, and compares."""
    import torch
    from sglang.kernels.ops.attention.flash_attention import flash_attn_with_kvcache as stock

    from hotforge.engines.sglang.attention import Attention

    attend, install = Attention._attend, Attention.install

    def both(self: Attention, call: dict[str, Any]) -> torch.Tensor | None:
        if (out := attend(self, call)) is not None:
            rows = torch.arange(len(out), device=out.device) < call["cu_seqlens_q"][-1]
            shadow._compare("attention", out, stock(**call | {"out": None}), rows[:, None, None])
        return out

    # By then the scheduler has its device, and is in no graph's pool.
    def with_tally(self: Attention) -> None:
        shadow._tallies["attention"] = torch.zeros(2, device="cuda")
        install(self)

    setattr(Attention, "_attend", both)  # noqa: B010
    setattr(Attention, "install", with_tally)  # noqa: B010


def _run_scheduler(*arguments: Any, **keywords: Any) -> None:
    # Left set, it would make the probe import vLLM.
    if os.environ.pop(shadow.VARIABLE, ""):
        _shadow_attention()
    from sglang.srt.managers import scheduler

    from bench.engine.probe import Probe

    probe = Probe()

    # SGLang's remote calls return nothing.
    def answer(self: Any, question: str, path: str) -> None:
        probe.get_model = lambda: self.tp_worker.model_runner.model
        Path(path).write_text(json.dumps(getattr(probe, question)()))

    scheduler.Scheduler.answer_probe = answer
    logging.getLogger("sglang.hotforge").setLevel(logging.INFO)
    scheduler.run_scheduler_process(*arguments, **keywords)


def _probe(engine: Any, question: str) -> Any:
    with tempfile.NamedTemporaryFile() as file:
        engine.collective_rpc("answer_probe", question=question, path=file.name)
        return json.load(file)


def _generate(
    engine: Any, prompts: list[Prompt], new: int, logprobs: int | None
) -> tuple[list[Answer], float]:
    request: dict[str, Any] = {"prompt" if isinstance(prompts[0], str) else "input_ids": prompts}
    if logprobs:
        request |= {"return_logprob": True, "top_logprobs_num": logprobs}
    sampling = {"temperature": 0, "max_new_tokens": new, "ignore_eos": True}
    start = time.perf_counter()
    results = engine.generate(sampling_params=sampling, **request)
    seconds = time.perf_counter() - start
    answers = []
    for each in results:
        steps = each["meta_info"].get("output_top_logprobs", ())
        choices = [{token: logprob for logprob, token, _ in step} for step in steps]
        answers.append(Answer(each.get("text", ""), each["output_ids"], choices))
    return answers, seconds


def _serve(pipe: Connection, variables: dict[str, str], options: dict[str, Any]) -> None:
    os.environ.update(variables)
    from sglang.srt.entrypoints.engine import Engine

    Engine.run_scheduler_process_func = staticmethod(_run_scheduler)
    with Engine(**options) as engine:
        if options.get("load_format") == "dummy":
            _probe(engine, "give_weights_real_scale")
        while request := pipe.recv():
            pipe.send(_probe(engine, request) if isinstance(request, str) else _generate(engine, *request))


class SglangServer(Server):
    """`options` are those of sglang.Engine."""

    serve = staticmethod(_serve)
