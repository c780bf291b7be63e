#!/usr/bin/env python3
"""Checks format and lint: of the named C++ files, or else of the whole tree.

It needs the program and the Python package in build/. Device headers are read in clang's CUDA mode, through
the kernels of lint_kernels.json. One that no kernel includes must compile by itself.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TIDY = [os.environ.get("CLANG_TIDY", "clang-tidy-22"), "--quiet", f"--config-file={ROOT}/.clang-tidy"]
CUDA = [
    *("-xcuda", "-std=c++20", "--cuda-device-only", "-nocudainc", "-nocudalib", "-Wall", "-Wextra"),
    *("-include", "scripts/nvrtc_prelude.h", f"-I{ROOT}"),
]
# bugprone-branch-clone takes any two asm statements with the same operands to be equal.
DEVICE_TIDY = [*TIDY, "--checks=-bugprone-branch-clone"]
ARCHITECTURES = {"a100": "sm_80", "h100": "sm_90a", "b200": "sm_100a"}


def passes(command: list[str]) -> bool:
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode != 0:
        print(f"FAILED: {' '.join(command)[:300]}\n{result.stdout}", flush=True)
    return result.returncode == 0


def tracked(*patterns: str) -> list[str]:
    return subprocess.check_output(["git", "ls-files", *patterns], cwd=ROOT, text=True).splitlines()


def host_checks(files: list[str]) -> list[list[str]]:
    commands = (ROOT / "build/compile_commands.json").read_text()
    untidied = [example for example in tracked("examples/*/main.cpp") if example not in commands]
    for example in untidied:
        print(f"lint: clang-tidy leaves out {example}, which needs a CUDA toolkit")
    # Other projects' sources are not in this build's compile commands.
    outside = ["--", "-std=c++20", "-Iinclude"]
    tidy = [
        [*TIDY, file, *(outside if file.startswith("tests/packaging/") else ["-p", "build"])]
        for file in files
        if file.endswith(".cpp") and file not in untidied
    ]
    return [["clang-format-14", "--dry-run", "--Werror", *files], *tidy]


def included(text: str, found: set[str]) -> set[str]:
    """Adds the device headers that a text reaches."""
    for name in re.findall(r'#include "(templates/.*)"', text):
        if name not in found:
            found.add(name)
            included((ROOT / name).read_text(), found)
    return found


def kernel_source(kernel: dict[str, Any], folder: Path) -> str:
    workload = folder / "workload.json"
    workload.write_text(json.dumps({"version": 1, "cases": [kernel["case"]]}))
    command = [f"{ROOT}/build/hotforge", "inspect", str(workload), "--emit=source", "--json"]
    command += [f"--cache={folder}/cache.db", f"--target={kernel['target']}"]
    command += [f"--config={pin}" for pin in kernel.get("config", "").split()]
    source: str = json.loads(subprocess.check_output(command))["cases"][0]["source"]
    # A kernel that no config selects borrows the constants of one that does.
    for old, new in kernel.get("replace", {}).items():
        source = source.replace(old, new)
    return source


def device_checks(headers: set[str], scratch: Path) -> list[list[str]]:
    commands = []
    alone = set(headers)
    for index, listed in enumerate(json.loads((ROOT / "scripts/lint_kernels.json").read_text())):
        kernel = {"target": "h100", **listed}
        folder = scratch / f"{index}-{kernel['case']['op']}"
        (folder / "generated").mkdir(parents=True)
        source = kernel_source(kernel, folder)
        reached = included(source, set())
        # A listing is the main file, then each generated header under its name.
        parts = ["kernel.cu", *re.split(r"^// (generated/\S+)$", source, flags=re.MULTILINE)]
        for name, text in zip(parts[::2], parts[1::2], strict=True):
            (folder / name).write_text(text)
        if reached & headers:
            architecture = f"--cuda-gpu-arch={ARCHITECTURES[kernel['target']]}"
            commands.append([*DEVICE_TIDY, f"{folder}/kernel.cu", "--", *CUDA, architecture])
        alone -= reached
    for index, header in enumerate(sorted(alone)):
        path = scratch / f"alone-{index}.cu"
        path.write_text(f'#include "{header}"\n')
        commands.append([*DEVICE_TIDY, str(path), "--", *CUDA, "--cuda-gpu-arch=sm_90a"])
    return commands


def python_checks() -> list[list[str]]:
    tool = [sys.executable, "-m"]
    return [
        [*tool, "ruff", "format", "--check"],
        [*tool, "ruff", "check"],
        [
            *tool,
            "mypy",
            "build/python/hotforge",
            "build/python/hotforge_plugin",
            *tracked("python/generate.py", "bench/*.py", "scripts/*.py"),
        ],
    ]


def main() -> int:
    named = [os.path.relpath(name, ROOT) for name in sys.argv[1:]]
    files = named or tracked("*.cpp", "*.h", "*.cuh", "*.cu")
    commands = host_checks(files) + ([] if named else python_checks())
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        if headers := {file for file in files if file.endswith(".cuh")}:
            commands += device_checks(headers, Path(scratch))
        failures = list(pool.map(passes, commands)).count(False)
    print(f"lint: {len(commands)} checks, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
