"""The attention functions, with the shapes of their results for torch.compile."""

from typing import Any

from hotforge import _native
from hotforge._tracing import Arguments, output, traceable


def _with_lse(arguments: Arguments, out: Any, name: str) -> tuple[Arguments, Any]:
    wanted = arguments.pop("return_lse", False)
    if not wanted and name not in arguments:
        return {"out": out}, out
    lse = output(arguments, name, out, (*out.shape[:-3], out.shape[-2], out.shape[-3]), "fp32")
    return {"out": out, name: lse}, (out, lse) if wanted else out


def _attention_results(arguments: Arguments) -> tuple[Arguments, Any]:
    q, v = arguments["q"], arguments["v"]
    # The native call gets every result from here, and so cannot tell which are new.
    for name in ("out", "lse"):
        if name not in arguments:
            arguments[f"fill_{name}"] = True
    out = output(arguments, "out", q, (*q.shape[:-1], v.shape[-1]), arguments.pop("out_dtype", None))
    return _with_lse(arguments, out, "lse")


def _merge_results(arguments: Arguments) -> tuple[Arguments, Any]:
    return _with_lse(arguments, output(arguments, "out", arguments["a"], arguments["a"].shape), "out_lse")


flash_attention = traceable(_native.flash_attention, ("q", "k", "v"), _attention_results)
mha_sm90 = traceable(_native.mha_sm90, ("q", "k", "v"), _attention_results)
merge_attention = traceable(_native.merge_attention, ("a", "a_lse", "b", "b_lse"), _merge_results)
