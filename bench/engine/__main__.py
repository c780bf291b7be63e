"""Runs vLLM or SGLang with and without the plugin, and compares their speed or their answers."""

import argparse
import contextlib
import importlib.metadata
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from bench import BUILD, results
from bench.engine import check, models, shadow, speed
from bench.engine.server import Server
from bench.engine.sglang_server import SglangServer

_OWN = (*models.MODELS, *models.CHECKPOINTS)
_SGLANG_NAMES = {
    "model": "model_path",
    "max_num_seqs": "max_running_requests",
    "max_num_batched_tokens": "chunked_prefill_size",
    "max_model_len": "context_length",
    "load_format": "load_format",
    "skip_tokenizer_init": "skip_tokenizer_init",
}


def _option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text} is not NAME=JSON; text needs quotes, as in dtype='\"half\"'"
        ) from None


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 -m bench.engine", description=__doc__)
    parser.add_argument("task", choices=("speed", "check"))
    parser.add_argument("model", help=f"a checkpoint, or for random weights one of {', '.join(_OWN)}")
    parser.add_argument(
        "options", nargs="*", type=_option, metavar="NAME=JSON", help="arguments of vllm.LLM or sglang.Engine"
    )
    parser.add_argument("--engine", choices=("vllm", "sglang"), default="vllm")
    parser.add_argument("--layers", type=int, default=8, help="of a model with random weights (8)")
    parser.add_argument(
        "--cache-gib", type=float, default=12, help="each vLLM's KV cache; 0 leaves it to vLLM (12)"
    )
    parser.add_argument("--rounds", type=int, default=3, help="timed, of each load (3)")
    parser.add_argument(
        "--calls-only", action="store_true", help="check with no stock engine, and so no texts"
    )
    parser.add_argument("--results", type=Path, default=results.PATH, help="the file that speeds go into")
    return parser.parse_intermixed_args()


def _options(arguments: argparse.Namespace, folder: Path) -> dict[str, Any]:
    options = {"model": arguments.model, "max_num_seqs": 128, "max_num_batched_tokens": 8192}
    if arguments.cache_gib:
        # Two engines share the GPU, so neither may size its cache by what is free.
        options |= {"kv_cache_memory_bytes": int(arguments.cache_gib * 2**30), "gpu_memory_utilization": 0.05}
    if arguments.model in models.MODELS:
        models.write_config(arguments.model, arguments.layers, folder)
        options["load_format"] = "dummy"
    if arguments.model in models.CHECKPOINTS:
        from bench.engine import checkpoint

        checkpoint.write(arguments.model, arguments.layers, folder)
    if arguments.model in _OWN:
        options |= {"model": str(folder), "skip_tokenizer_init": True, "max_model_len": 32768}
    if arguments.engine == "sglang":
        options = {_SGLANG_NAMES[name]: value for name, value in options.items() if name in _SGLANG_NAMES}
        # It sizes its cache in tokens. These hold the largest load.
        options |= {"max_total_tokens": 3 << 17, "log_level": "warning"}
    return options | dict(arguments.options)


def _title(arguments: argparse.Namespace) -> str:
    """What tells this run's speeds from others'."""
    words = [f"{arguments.engine} {importlib.metadata.version(arguments.engine)}", arguments.model]
    words += [f"{arguments.layers} layers"] if arguments.model in _OWN else []
    return ", ".join([*words, *(f"{name}={value}" for name, value in arguments.options)])


def main() -> int:
    arguments = _arguments()
    # The engine's processes need this package, and the plugin's entry point.
    paths = [str(Path(__file__).parents[2]), str(BUILD / "python"), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    plugin = {"HOTFORGE_ENABLE": os.environ.get("HOTFORGE_ENABLE") or "all"}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        options = _options(arguments, Path(folder))

        def start(variables: dict[str, str]) -> Server:
            server = SglangServer if arguments.engine == "sglang" else Server
            return servers.enter_context(contextlib.closing(server(variables, options)))

        if arguments.task == "speed":
            both = {"stock": start({"HOTFORGE_ENABLE": ""}), "hotforge": start(plugin)}
            speeds = speed.measure(both, arguments.rounds)
            print(speed.table(speeds), flush=True)
            results.put(arguments.results, "engines", _title(arguments), speeds)
            return 0
        ours = start(plugin | {shadow.VARIABLE: "1"})
        stock = None if arguments.calls_only else start({"HOTFORGE_ENABLE": ""})
        batches = check.token_batches() if arguments.model in _OWN else check.text_batches()
        findings = check.check(ours, stock, batches)
        print(json.dumps(findings), flush=True)
        return 1 if findings["faults"] else 0


if __name__ == "__main__":
    sys.exit(main())
