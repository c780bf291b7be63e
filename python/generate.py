"""Writes _operations.py, the typed functions and plans of each declared operation: generate.py FOLDER

FOLDER is the built package. It cannot be imported yet, so its native module is loaded alone.
"""

import importlib
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from textwrap import indent
from typing import Any

Parameter = dict[str, Any]

HEADER = '''"""Made by generate.py from the operations' declarations."""

from __future__ import annotations

from typing import Any, Literal, TypeVar, overload

from hotforge._dispatch import NATIVE, trace, tracing
from hotforge._libraries import Tensor
from hotforge._masks import Functor, Mask
from hotforge._native import FunctionPlan
from hotforge._runtime import Config, Runtime

T = TypeVar("T", bound=Tensor)
'''
TYPES = {"tensor": "Tensor", "flag": "bool", "request": "bool", "int": "int", "float": "float"}
TYPES |= {"pair": "tuple[int, int]", "mask": "Mask | Tensor", "functor": "Functor", "dtype": "object"}
TYPES |= {"stream": "object", "config": "Config", "runtime": "Runtime"}


def declare(parameter: Parameter) -> str:
    kind = TYPES[parameter["type"]]
    kind += " | float" if parameter["as_number"] else ""
    kind += " | Literal[False]" if parameter["omissible"] else ""
    if parameter["required"]:
        return kind
    return f"{kind}{'' if kind in ('bool', 'object') else ' | None'} = {parameter['default']}"


def signature(name: str, declared: dict[str, str], positional: int, returns: str) -> str:
    parts = [f"{key}: {value}" for key, value in declared.items()]
    parts = ["self"] * (name == "run") + parts[:positional] + ["*"] + parts[positional:]
    return "".join([f"def {name}(\n", *(f"    {each},\n" for each in parts), f") -> {returns}:"])


def overloads(parameters: list[Parameter]) -> Iterator[tuple[dict[str, str], str]]:
    """For each choice of the keywords that request results, their types and what the call returns."""
    keywords = [each["result"]["request_keyword"] for each in parameters if each["result"]]
    requests = [each for each in keywords if each]
    for choice in itertools.product(("Literal[False] = False", "Literal[True]"), repeat=len(requests)):
        count = len(keywords) - len(requests) + choice.count("Literal[True]")
        returns = ["None", "T"][count] if count < 2 else f"tuple[{', '.join('T' * count)}]"
        omissible = any(each["omissible"] for each in parameters)
        yield dict(zip(requests, choice, strict=True)), "Any" if omissible else returns


def define(name: str, function: Any, doc: str, body: str, returns: str = "") -> str:
    """`body` may use the tuple `values`. `run` is a plan's method, whose config and runtime are fixed."""
    parameters, fixed = function.parameters, ("config", "runtime") if name == "run" else ()
    declared = {each["name"]: declare(each) for each in parameters if each["name"] not in fixed}
    values = ", ".join("None" if each["name"] in fixed else each["name"] for each in parameters)
    text = ""
    if not returns:
        # Results have the type of the first tensor.
        declared[parameters[0]["name"]] = "T"
        forms = list(overloads(parameters))
        returns = " | ".join(dict.fromkeys(result for _, result in forms))
        for requests, result in [*forms, ({}, returns)] if len(forms) > 1 else ():
            text += f"@overload\n{signature(name, declared | requests, function.positional, result)} ...\n"
    body = indent(f'r"""{doc} """\nvalues = {values}\nreturn {body}\n', "    ")
    return f"{text}{signature(name, declared, function.positional, returns)}\n{body}"


def main(folder: str) -> None:
    sys.path.insert(0, folder)
    definitions = {}
    for name, function in importlib.import_module("_native").functions().items():
        body = f'trace("{name}", values) if tracing() else NATIVE["{name}"].call(values)'
        definitions[name] = define(name, function, function.doc, body)
        plan, prepare = function.plan, function.prepare
        if plan not in definitions:
            run = define("run", function, f"Launches as {name} does, with no look-up.", "self._run(values)")
            members = indent(f'"""What {prepare} returns."""\n\n{run}', "    ")
            definitions[plan] = f"class {plan}(FunctionPlan):\n{members}"
            doc = f"Chooses, compiles and loads the kernel that {name} would run, and launches nothing."
            definitions[prepare] = define(prepare, function, doc, f'{plan}(NATIVE["{name}"], values)', plan)
    text = "\n\n".join([f"{HEADER}\n__all__ = {sorted(definitions)}\n", *definitions.values()])
    Path(folder, "_operations.py").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1])
