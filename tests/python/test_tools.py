"""The scripts in tools/. The ledger is tried on small kernels, and held to what ptxas says of them."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / "tools"
SOURCE = """
namespace project::SPACE { namespace {
template <int kValues>
__global__ void mix(float* data, int rounds) {
  __shared__ float tile[300];
  float values[kValues];
  tile[threadIdx.x] = data[threadIdx.x];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kValues; ++i) values[i] = data[i * 512 + threadIdx.x];
  for (int round = 0; round < rounds; ++round) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = values[i] * values[(i + 7) % kValues] + tile[round];
  }
#pragma unroll
  for (int i = 0; i < kValues; ++i) data[i * 512 + threadIdx.x] = values[i];
}
}
const void* kernels[] = {(const void*)mix<2>, (const void*)mix<60>};
}
"""


def ledger(*words):
    return subprocess.run([sys.executable, TOOLS / "kernel_ledger.py", *words], capture_output=True, text=True)


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    """Each object file, and what ptxas said of it."""
    if shutil.which("nvcc") is None:
        pytest.skip("needs nvcc")
    variants = {"first": ("a", 128), "moved": ("a", 128), "renamed": ("b", 128), "tight": ("a", 32)}
    built = {}
    for name, (space, registers) in variants.items():
        source = tmp_path_factory.mktemp(name) / f"{name}.cu"
        source.write_text("\n" * len(built) + SOURCE.replace("SPACE", space))
        flags = ["-std=c++17", "--generate-code=arch=compute_90,code=sm_90", f"-maxrregcount={registers}", "-Xptxas=-v"]
        command = ["nvcc", *flags, "-c", source, "-o", source.with_suffix(".o")]
        built[name] = (
            source.with_suffix(".o"),
            subprocess.run(command, capture_output=True, text=True, check=True).stderr,
        )
    return built


@pytest.mark.parametrize("name", ["first", "tight"])
def test_the_ledger_agrees_with_ptxas(builds, name):
    binary, said = builds[name]
    pattern = r"Compiling.*?mixILi(\d+)E.*?(\d+) bytes stack frame, (\d+) bytes spill.*?Used (\d+) registers"
    expected = {
        f"a::mix<{values}>": (int(stack), int(spilled) > 0, int(registers))
        for values, stack, spilled, registers in re.findall(pattern, said, re.DOTALL)
    }
    kernels = json.loads(ledger("list", binary, "--json").stdout)
    assert {k["name"]: (k["stack"], k["spills"] > 0, k["registers"]) for k in kernels} == expected
    assert expected["a::mix<60>"][1] == (name == "tight")
    assert {kernel["shared"] for kernel in kernels} == {1200 + 1024}  # sm_90 reserves the first KiB


@pytest.mark.parametrize(
    ("name", "code", "said"),
    [("moved", 0, "2 same, 0 renamed"), ("renamed", 0, "a::mix<60> -> b::mix<60>"), ("tight", 1, "spills 0 -> ")],
)
def test_only_other_machine_code_is_a_change(builds, name, code, said, tmp_path):
    (tmp_path / "old.json").write_text(ledger("list", builds["first"][0], "--json").stdout)
    outcome = ledger("compare", tmp_path / "old.json", builds[name][0])
    assert (outcome.returncode, said in outcome.stdout) == (code, True), outcome


def test_a_spill_fails_until_it_is_recorded(builds, tmp_path):
    def run(command, name):
        return ledger(command, builds[name][0], "--record", tmp_path / "spills.json")

    assert [run(command, "first").returncode for command in ("record", "check")] == [0, 0]
    failed = run("check", "tight")
    assert (failed.returncode, "a::mix<60>: spills 0 -> " in failed.stdout) == (1, True)
    assert [run(command, "tight").returncode for command in ("record", "check")] == [0, 0]
    assert run("check", "first").returncode == 0


@pytest.mark.parametrize("build", [TOOLS, sys.executable])
def test_a_build_without_kernels_does_not_pass(build):
    outcome = ledger("check", build)
    assert (outcome.returncode, "CUDA" in outcome.stderr) == (2, True)


@pytest.mark.parametrize(
    ("requirement", "installed", "met"),
    [
        ("ruff>=0.17,<0.18", "0.17.3", True),
        ("ruff>=0.17,<0.18", "0.18.0", False),
        ("ruff>=0.17,<0.18", "0.9.0", False),
        ("ruff >= 0.17.0, < 0.18.0", "0.18", False),
        ("torch>=2.11.0", "2.11+cu130", True),
        ("numpy>=1.2,<2", "2.0.0.0", False),
        ("rich", "14.0", True),
        ("rich", None, False),
        ("rich~=13.0", "14.0", False),
    ],
)
def test_set_up_honours_both_bounds(requirement, installed, met, monkeypatch):
    is_met = runpy.run_path(str(TOOLS / "prepare_venv.py"))["is_met"]
    monkeypatch.setitem(is_met.__globals__, "installed_version", lambda _: installed)
    assert is_met(requirement) == met
