"""Runs or compiles the manual's snippets, and follows its links. CONTRIBUTING.md gives the rules."""

import ast
import functools
import importlib
import inspect
import os
import re
import runpy
import shlex
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

import givens
import pytest
import torch
from givens import ROOT

import hotforge

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PROGRAM = Path(os.environ["PROGRAM"])
# Other commands have their options checked, and are not run.
COMMAND = re.compile(r"(?<![\w/-])hotforge (info|workload|prewarm|inspect|bench|cache)\b[^#]*")
# Their Python needs a checkpoint.
NOT_RUN = {"migrating"}


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    text: str

    @property
    def file(self):
        """The name in a first line such as `# app.py`."""
        match = re.match(r"(?:#|//) (\S+\.\w+)\n", self.text)
        return match and match[1]

    @property
    def python(self):
        return "\n" * (self.line - 1) + self.text

    @property
    def cpp(self):
        return f'#line {self.line} "{self.page}"\n{self.text}'


def blocks(*languages, pages=PAGES):
    return [
        Block(page, match.string.count("\n", 0, match.start(2)) + 1, *match.groups())
        for page in pages
        for match in FENCE.finditer(page.read_text())
        if match[1] in languages or not languages
    ]


def each_page(*languages):
    pages = dict.fromkeys(block.page for block in blocks(*languages)) if languages else PAGES
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


def prose(page):
    return FENCE.sub("", page.read_text())


def run(command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout


def run_forked(function, variables=None):
    """Gives it a runtime of its own, without the seconds that importing torch takes. Returns its output."""
    with tempfile.TemporaryFile("w+") as output:
        if (child := os.fork()) == 0:
            status = 1
            try:
                sys.stdout = sys.stderr = output
                os.environ.update(variables or {})
                givens.pretend_gpu()
                function()
                status = 0
            except SystemExit as stop:
                status = int(bool(stop.code))
            except BaseException:
                traceback.print_exc()
            finally:
                output.flush()
                os._exit(status)
        status = os.waitpid(child, 0)[1]
        output.seek(0)
        text = output.read()
    assert status == 0, text
    return text


@pytest.fixture(autouse=True)
def folder(tmp_path, tmp_path_factory, monkeypatch):
    """A page works in a folder of its own. All share a cache, so a kernel compiles once."""
    for name in set(os.environ) - {"HOTFORGE_NVRTC", "HOTFORGE_SITE_PACKAGES"}:
        if name.startswith(("HOTFORGE_", "SLURM_", "TORCHELASTIC_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOTFORGE_CACHE", str(tmp_path_factory.getbasetemp() / "shared.db"))
    monkeypatch.setenv("LD_LIBRARY_PATH", os.environ["FAKE_DRIVER"], prepend=":")
    monkeypatch.setenv("PATH", str(PROGRAM.parent), prepend=":")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    givens.write_files(tmp_path)
    return tmp_path


def test_every_block_has_a_known_language():
    known = {"python", "sh", "dockerfile", "cpp", "cuda", "json", "cmake", "text"}
    assert [(block.page.name, block.line) for block in blocks() if block.language not in known] == []


@functools.cache
def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!https?:)([^)]*)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in prose(PAGES[0])] == []


def test_workloads_load():
    # tests/workload/format_test.cpp loads those of workloads.md.
    for block in blocks("json", pages=[page for page in PAGES if page.stem != "workloads"]):
        assert len(hotforge.Workload.parse(block.text)) > 0


def compile_cpp(source):
    flags = ["-std=c++20", "-fsyntax-only", "-I.", f"-I{ROOT}", f"-I{ROOT}/include"]
    run([os.environ["CXX"], *flags, "-xc++", "-"], input=source)


def test_cpp_compiles():
    built = re.findall(r"hotforge_example\(\w+ (\S+\.md)\)", (ROOT / "examples/CMakeLists.txt").read_text())
    ours = blocks("cpp", pages=[page for page in PAGES if str(page.relative_to(ROOT)) not in built])
    compile_cpp("#include <hotforge/hotforge.h>\n" + "".join(block.cpp for block in ours if not block.file))


def test_files_that_a_page_adds_to_the_tree_compile():
    files = {block.file: block.cpp for block in blocks("cpp") if block.file}
    for name, text in files.items():
        path = Path(name.removeprefix("include/"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    compile_cpp("".join(f'#include "{name}"\n' for name in files if name.endswith(".cpp")))

    # The host compiler has not seen the kernels, so a user's kernel instantiates each for NVRTC.
    source = (
        "struct Traits { using Element = float; static constexpr struct { int threads; } kSettings{32}; };"
    )
    calls = ""
    for name, text in files.items():
        if "struct Kernel" in text:
            source += f'\n#include "{name}"\n'
            calls += re.search(r"namespace (\S+) \{", text)[1] + "::Kernel<Traits>::run({});"
    assert calls
    headers = {name: text for name, text in files.items() if name.endswith(".cuh")}
    source += f"__global__ void snippets(float*) {{ {calls} }}"
    out = hotforge.Kernel.output("out", "fp32", [1])
    kernel = hotforge.Kernel("snippets", source=source, headers=headers, arguments=[out], grid=[1], block=[1])
    run_forked(lambda: kernel.prepare(torch.empty(1)))


def test_cuda_compiles():
    outline, members = blocks("cuda")

    def compile_both():
        Path("rms_norm.cu").write_text(outline.text)
        rms_norm = importlib.import_module("rms_norm").rms_norm
        hotforge.inspect(rms_norm.workload({"T": "bf16", "rows": 1, "N": 64}), "ptx")

        given = givens.names(members.page)
        mask = hotforge.Mask.custom(hotforge.Functor("members", members.text).bind("prefix", given["prefix"]))
        hotforge.prepare_attention(given["q"], given["k"], given["v"], mask=mask, config="family=naive")

    run_forked(compile_both)


def bind_calls(block):
    """Checks each call of a hotforge function against its signature."""
    for node in ast.walk(ast.parse(block.python, block.page)):
        if isinstance(node, ast.Call) and re.fullmatch(r"hotforge(\.\w+)+", name := ast.unparse(node.func)):
            module, _, function = name.rpartition(".")
            signature = inspect.signature(getattr(importlib.import_module(module), function))
            signature.bind(*node.args, **{keyword.arg: None for keyword in node.keywords})


@each_page("python")
def test_python_runs(page):
    def run_page():
        names = givens.names(page)
        for block in blocks("python", pages=[page]):
            if page.stem in NOT_RUN:
                bind_calls(block)
            elif not block.file:
                exec(compile(block.python, page, "exec"), names)

    run_forked(run_page)


@functools.cache
def help_of(*command):
    if command[0] == "hotforge":
        return run([*command, "--help"])

    def show():
        sys.argv = ["", "--help"]
        runpy.run_module(command[0], run_name="__main__")

    return run_forked(show)


def check_options(line):
    """For a command of the project that is not run."""
    words = shlex.split(line, comments=True)
    if words[0] == "make":
        targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
        assert {word for word in words[1:] if "=" not in word} <= set(targets), line
        return
    if words[0].endswith(".sh"):
        assert (ROOT / words[0].removeprefix("bundle/")).exists(), line
        return
    if words[0] == "hotforge":
        command = words[: 3 if words[1] == "cache" else 2]
        for depth, word in enumerate(command[1:], 1):
            assert re.search(rf"^ +{word} ", help_of(*command[:depth]), re.MULTILINE), line
    elif not (command := re.findall(r"^python3 -m (bench\.\w+)", line)):
        return
    known = re.findall(r"--[\w-]+", help_of(*command))
    assert {word for word in words if word.startswith("--")} <= set(known), line


@each_page()
def test_commands_in_the_prose_exist(page):
    for line in re.findall(r"`((?:hotforge|make|python3 -m) [^`]*)`", prose(page)):
        check_options(line)


def lines_of(block):
    if block.language == "sh":
        return block.text.splitlines()
    # The image's folder is the page's.
    text = block.text.replace("/opt/hotforge/", "./").replace("ENV ", "export ").replace("RUN ", "")
    return text.splitlines()


@each_page("sh", "dockerfile")
def test_commands_run(page, monkeypatch):
    for block in blocks("python", pages=[page]):
        if block.file:
            Path(block.file).write_text(block.python)
    if page.stem == "tutorial":
        Path("calls.json").write_text(blocks("json", pages=[page])[0].text)

    for line in (line for block in blocks("sh", "dockerfile", pages=[page]) for line in lines_of(block)):
        settings, command = re.fullmatch(r"(?:export )?((?:\w+=\S+ ?)*)(.*)", line).groups()
        variables = dict(setting.split("=", 1) for setting in settings.split())
        for name in variables:
            assert f"`{name}`" in prose(ROOT / "docs/cli.md"), line
        output = ""
        if not command:
            for name, value in variables.items():
                monkeypatch.setenv(name, value)
        elif script := re.match(r"python3 (\w+\.py)", command):
            output = run_forked(functools.partial(runpy.run_path, script[1]), variables)
        elif (ours := COMMAND.search(command)) or command.startswith("grep "):
            # A launcher, such as srun, is left out.
            command = ours[0].removesuffix("'") if ours and ours.start() else command
            if page.stem == "tutorial":
                # A search of real attention would compile dozens of large kernels.
                command = re.sub(r"prewarm(?!.*--no-tune)", "prewarm --no-tune", command)
            output = run(["bash", "-ec", command], env=os.environ | variables)
        else:
            check_options(command)
        for expected in re.findall(r'# prints "(.*)"', line):
            assert expected in output.splitlines(), line
