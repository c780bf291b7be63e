"""Other releases of NVRTC than the build's. CTest sets PROGRAM, PYTHONPATH, FAKE_DRIVER and WHEELS."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CASES = Path(__file__).with_name("cases.json")
# 12.3 is the oldest that is supported, and 12.8 the oldest for Blackwell.
REQUIREMENTS = {
    "12.2": "nvidia-cuda-nvrtc-cu12==12.2.140",
    "12.3": "nvidia-cuda-nvrtc-cu12==12.3.52",
    "12.5": "nvidia-cuda-nvrtc-cu12==12.5.82",
    "12.6.20": "nvidia-cuda-nvrtc-cu12==12.6.20",
    "12.6.68": "nvidia-cuda-nvrtc-cu12==12.6.68",
    "12.8": "nvidia-cuda-nvrtc-cu12==12.8.61",
    "newest": "nvidia-cuda-nvrtc<14",
}
EVERYWHERE = {"decode", "invariant", "naive", "mma", "warp", "histogram"}
FAMILIES = {
    "a100": EVERYWHERE | {"fa2", "scalar"},
    "h100": EVERYWHERE | {"fa3", "wgmma"},
    "b200": EVERYWHERE | {"fa2", "tcgen05"},
}
FAMILIES["l40s"] = FAMILIES["rtx5090"] = FAMILIES["a100"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith("HOTFORGE_") or name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOTFORGE_CACHE", str(tmp_path / "cache.db"))
    monkeypatch.setenv("LD_LIBRARY_PATH", os.environ["FAKE_DRIVER"])


def site_packages(release):
    folder = Path(os.environ["WHEELS"], release)
    if not (folder / "nvidia").exists():
        options = ["--quiet", "--disable-pip-version-check", "--upgrade", "--target", folder]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, REQUIREMENTS[release]], check=True)
    return folder


def libraries(release):
    (folder,) = site_packages(release).glob("nvidia/*/lib")
    return folder


def environment_with(name, *releases):
    for release in releases:
        folder = Path(name, "lib/python3.12/site-packages/nvidia")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / libraries(release).parent.name).symlink_to(libraries(release).parent)
    return Path(name).resolve()


def run(*arguments, program=None, **variables):
    command = [program or os.environ["PROGRAM"], *arguments]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def report(*arguments, **variables):
    done = run(*arguments, "--json", **variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def compilers():
    return {kernel["nvrtc"] for kernel in report("cache", "list")["files"][0]["kernels"]}


@pytest.mark.parametrize(
    ("release", "target"),
    [("12.3", target) for target in ("a100", "h100")]
    + [("12.6.68", "h100"), ("12.8", "h100"), ("12.8", "b200"), ("12.8", "rtx5090")]
    + [("newest", target) for target in FAMILIES],
)
def test_every_family_compiles_with_no_spill_or_note(release, target):
    choices = [(), ("--case", "gemv-m16", "--config", "family=warp")]
    if target == "b200":
        choices.append(("--case", "index", "--config", "family=tcgen05"))
    command = ("inspect", CASES, "--target", target, "--emit", "resources")
    reports = [report(*command, *choice, HOTFORGE_NVRTC=libraries(release)) for choice in choices]
    cases = [case for each in reports for case in each["cases"]]
    assert set(re.findall(r"family=(\w+)", str(cases))) >= FAMILIES[target]
    assert all(case["resources"] for case in cases)
    kernels = [{"case": case["id"], **kernel} for case in cases for kernel in case["resources"]]
    assert [kernel for kernel in kernels if kernel["spill_bytes"] or kernel["serialised"]] == []


@pytest.mark.parametrize("release", ["12.3", "newest"])
def test_users_kernels_compile_and_launch_with_their_references(release):
    workload = ROOT / "examples/custom_kernel/workload.json"
    assert report("bench", workload, HOTFORGE_NVRTC=libraries(release))["ok"]


@pytest.mark.parametrize(("cuda", "major"), [(12040, "12"), (12080, "12"), (13000, "13"), (14000, "13")])
def test_the_driver_chooses_the_release(cuda, major):
    machine = {"VIRTUAL_ENV": environment_with("env", "12.8", "newest"), "FAKE_CUDA_VERSION": cuda}
    info = report("info", **machine)
    assert (info["nvrtc"][:2], info["missing"]) == (major, [])
    assert report("bench", CASES, "--case", "merge", **machine)["ok"]
    assert compilers() == {info["nvrtc"]}


def test_a_named_target_gets_cubins_that_every_driver_loads():
    packages = environment_with("env", "12.8", "newest")
    report("prewarm", CASES, "--case", "merge", "--target", "h100", "--no-tune", VIRTUAL_ENV=packages)
    assert {version[:2] for version in compilers()} == {"12"}


@pytest.mark.parametrize(("gpu", "unfit"), [("h100", "12.2"), ("h100", "12.6.20"), ("b200", "12.3")])
def test_a_release_that_does_not_suit_is_passed_over(gpu, unfit):
    machine = {
        "VIRTUAL_ENV": environment_with("first", unfit),
        "CONDA_PREFIX": environment_with("second", "12.8"),
        "FAKE_CUDA_VERSION": 12080,
        "FAKE_CUDA_GPUS": gpu,
    }
    assert report("bench", CASES, "--case", "merge", **machine)["ok"]
    assert compilers() <= {"12.8", "12.9"}


@pytest.mark.parametrize(
    ("release", "cuda", "gpu", "words"),
    [
        ("newest", 12040, "h100", "supports CUDA 12.4.*pip install nvidia-cuda-nvrtc-cu12"),
        ("12.2", 12040, "h100", "needs NVRTC 12.3 or a later 12.x.*NVRTC 12.2 at .* is too old"),
        ("12.5", 12080, "h100", "NVRTC 12.5 at .* slow kernels.* 12.6.68"),
        ("12.6.20", 12080, "h100", "NVRTC 12.6 at .* slow kernels.* 12.6.68"),
        ("12.3", 13000, "b200", "needs NVRTC 12.8 or later.*NVRTC 12.3 at .* is too old"),
    ],
)
def test_with_none_that_suits_info_and_a_call_say_what_to_install(release, cuda, gpu, words):
    machine = {"HOTFORGE_NVRTC": libraries(release), "FAKE_CUDA_VERSION": cuda, "FAKE_CUDA_GPUS": gpu}
    info = report("info", **machine)
    (missing,) = info["missing"]
    assert info["nvrtc"] == ""
    assert re.search(words, missing)
    assert missing in run("bench", CASES, "--case", "merge", **machine).stderr


@pytest.mark.parametrize(
    "arguments", [("-m", "hotforge", "info"), ("-c", "import hotforge; print(hotforge.system_info())")]
)
def test_python_finds_a_wheel_anywhere_on_its_path(arguments):
    path = f"{os.environ['PYTHONPATH']}:{site_packages('12.8')}"
    done = run(*arguments, program=sys.executable, PYTHONPATH=path, FAKE_CUDA_VERSION=12080)
    assert "libnvrtc.so.12" in done.stdout, done.stderr


def test_a_serialised_default_is_never_silent():
    shutil.copytree(ROOT / "templates", "templates")
    consumer = Path("templates/attention/sm90/consumer.cuh")
    consumer.write_text(re.sub(r"(float (scores|output)_\[.*\])\{\}", r"\1", consumer.read_text()))
    command = ("bench", CASES, "--case", "prefill-short")
    assert "warning" not in run(*command, HOTFORGE_NVRTC=libraries("12.8")).stderr
    # The second run takes the kernel from the cache.
    for _ in range(2):
        done = run(*command, HOTFORGE_NVRTC=libraries("12.8"), HOTFORGE_TEMPLATES="templates")
        assert re.search(r"warning: .*NVRTC 12\.8.*\(C75", done.stderr)
