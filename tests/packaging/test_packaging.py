"""Each way of getting hotforge, tried outside the checkout. CTest sets BUILD and CUDA_INCLUDE."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CASE = {"op": "attention", "heads": 8, "depth": 64, "batch": [[1, 512, 512]]}
FROM_PYTHON = """
import hotforge
print(hotforge.system_info().nvrtc_path)
print(hotforge.inspect("workload.json", "ptx", target="h100")[0].text)
print(hotforge.counters())
"""
FROM_ENGINE = """
import sys
from importlib.metadata import entry_points
(entry,) = entry_points(group=sys.argv[1])
entry.load()()
print(entry.name, entry.value)
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith("HOTFORGE_") or name in ("PYTHONPATH", "VIRTUAL_ENV", "LD_LIBRARY_PATH"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOTFORGE_CACHE", str(tmp_path / "cache.db"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    # A build folder at the top of the copy gives the compiler the same relative paths as the main build's.
    monkeypatch.setenv("SKBUILD_BUILD_DIR", "build")
    if shutil.which("ccache"):
        monkeypatch.setenv("CMAKE_CXX_COMPILER_LAUNCHER", "ccache")
        monkeypatch.setenv("CCACHE_BASEDIR", str(tmp_path))


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def clone():
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"file://{ROOT}"


def pip(*arguments):
    if not Path("env").exists():
        run(sys.executable, "-m", "venv", "env")
    run("env/bin/python", "-m", "pip", "--disable-pip-version-check", *arguments)


def check_installed_package():
    Path("workload.json").write_text(json.dumps({"version": 1, "cases": [CASE]}))
    report = json.loads(run("env/bin/hotforge", "prewarm", "workload.json", "--target", "h100", "--json"))
    assert (report["compiled"], report["cached"]) == (1, 0)
    nvrtc, *ptx, counters = run("env/bin/python", "-c", FROM_PYTHON).splitlines()
    assert Path(nvrtc).is_relative_to(Path("env").resolve())
    assert any("wgmma.mma_async" in line for line in ptx)
    assert "compiles=0" in counters
    for engine, group in (("vllm", "vllm.general_plugins"), ("sglang", "sglang.srt.plugins")):
        assert run("env/bin/python", "-c", FROM_ENGINE, group) == f"hotforge hotforge_plugin:{engine}\n"

    for cuda in ("12", "13"):
        driver = (f"LD_LIBRARY_PATH={os.environ['BUILD']}/fake_driver", f"FAKE_CUDA_VERSION={cuda}000")
        info = json.loads(run("env", *driver, "env/bin/hotforge", "info", "--json"))
        assert info["nvrtc"].startswith(cuda)
        assert Path(info["nvrtc_path"]).is_relative_to(Path("env").resolve())

    (package,) = Path("env").resolve().glob("lib/*/site-packages/hotforge")
    check_needs_only_the_system(package / "hotforge", *package.glob("*.so"))


def check_needs_only_the_system(*binaries):
    needed = set(re.findall(r"(\S+)\.so\S* => /", run("ldd", *binaries)))
    assert "not found" not in run("ldd", *binaries)
    assert (
        {"libc"} <= needed <= {"libc", "libm", "libdl", "libpthread", "libgcc_s", "libstdc++", "libhotforge"}
    )


def test_wheel():
    run("git", "clone", "--quiet", clone(), "source")
    run("make", "-C", "source", "wheel")
    Path("source/dist").rename("dist")
    shutil.rmtree("source")
    (wheel,) = Path("dist").iterdir()
    assert "manylinux_2_" in wheel.name
    assert ("abi3" in wheel.name) == (sys.version_info >= (3, 12))
    names = ("_native.pyi", "_operations.py", "py.typed", "compat/flash_attn.py", "engines/vllm/worker.py")
    wanted = {f"hotforge/{name}" for name in names}
    assert wanted <= set(zipfile.ZipFile(wheel).namelist())
    pip("install", "--only-binary", ":all:", wheel)
    check_installed_package()


def test_git():
    pip("install", f"git+{clone()}")
    check_installed_package()


def check_consumer(*options):
    shutil.copytree(Path(__file__).with_name("consumer"), "consumer")
    run("cmake", "-S", "consumer", "-B", "consumer/build", "-G", "Ninja", *options)
    run("cmake", "--build", "consumer/build")
    output = run("consumer/build/consumer")
    assert "wgmma.mma_async" in output
    assert "refused: q is absent" in output


def test_find_package():
    run("cmake", "--install", os.environ["BUILD"], "--prefix", "first")
    prefix = Path("first").rename("moved").resolve()
    assert {each.name for each in prefix.iterdir()} <= {"bin", "include", "lib", "lib64"}
    check_consumer(f"-DCMAKE_PREFIX_PATH={prefix}")
    assert "nvrtc" in run(prefix / "bin/hotforge", "info").lower()

    # Every exported name is hotforge's own, and is declared in an installed header, but for those through
    # which the Python module reaches every operation and users' kernels.
    bindings = {"operations", "Operation::check_overlap", "detail::find_plan", "detail::prepare"}
    bindings |= {"custom::parse_spec", "custom::spec_text", "custom::form_of_absent"}
    (library,) = prefix.glob("lib*/**/libhotforge.so")
    check_needs_only_the_system(library, prefix / "bin/hotforge")
    declared = set(
        re.findall(r"\w+", "".join(each.read_text() for each in prefix.glob("include/hotforge/*")))
    )
    symbols = run("nm", "--dynamic", "--defined-only", "--demangle", "--just-symbols", library).splitlines()
    assert any("flash_attention" in symbol for symbol in symbols)
    for symbol in symbols:
        name = re.fullmatch(r"(?:\w+ (?:name )?for )?(hotforge::[\w:~]+).*", symbol)
        assert name, symbol
        public = set(re.findall(r"\w+", name[1])) <= declared
        assert public or name[1].removeprefix("hotforge::") in bindings, symbol


def test_add_subdirectory():
    check_consumer(f"-DHOTFORGE_SOURCE={ROOT}", f"-DHOTFORGE_CUDA_INCLUDE={os.environ['CUDA_INCLUDE']}")
    assert not Path("consumer/build/hotforge/tests").exists()
