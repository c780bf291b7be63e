"""Refuses the transformers models, and the calls of their layers, that hotforge cannot serve."""

import functools
import inspect
import re
import sys
from typing import Any

from transformers import PreTrainedModel

from hotforge import InvalidArgumentError

_names: set[str] = set()
_library_check = PreTrainedModel.get_correct_attn_implementation


@functools.cache
def _fault(module: str) -> str | None:
    """What rules out the models of a Python module. Like transformers' own check, this reads the source."""
    try:
        source = inspect.getsource(sys.modules[module])
    except (KeyError, OSError, TypeError):
        # Nothing is at stake: a model that keeps its own attention is given eager attention's mask.
        return None
    if re.search(r"ATTENTION_CLASSES\[", source):
        return "picks its attention layers from a list of its own"
    if (
        re.search(r"^class \w*Attention\w*\(.*Module\)", source, re.M)
        and "ALL_ATTENTION_FUNCTIONS" not in source
    ):
        return "does not use transformers' attention interface"
    if "block_indices=" in source and "ALL_ATTENTION_FUNCTIONS" in source:
        return "needs a block-sparse kernel"
    return None


def _check(model: Any, requested_attention: str | None, *args: Any, **keywords: Any) -> Any:
    if requested_attention in _names and (fault := _fault(type(model).__module__)):
        raise InvalidArgumentError(
            f'attn_implementation is "{requested_attention}", but {type(model).__name__} {fault}; '
            'use "eager" for it'
        )
    return _library_check(model, requested_attention, *args, **keywords)


def check_models_on_load(*names: str) -> None:
    """transformers asks nothing of a registered implementation, so its own check is wrapped."""
    _names.update(names)
    PreTrainedModel.get_correct_attn_implementation = _check


def refuse_unsupported(dropout: float, keywords: dict[str, Any], *more: str) -> None:
    """`more` names the further keywords that must be absent."""
    if dropout:
        raise InvalidArgumentError(f"dropout is {dropout}, and hotforge has none; call model.eval()")
    given = [
        name for name in ("head_mask", "sinks", "block_indices", *more) if keywords.get(name) is not None
    ]
    if keywords.get("output_attentions"):
        given.append("output_attentions")
    if given:
        raise InvalidArgumentError(
            f'{given[0]} is given, and hotforge does not support it; use attn_implementation="eager"'
        )
