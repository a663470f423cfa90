"""benchmarks/refresh.py with jobs of our own, and the sweep's points and verdict."""

import importlib
import sys
import tarfile
from pathlib import Path

import pytest

JOBS = """
import os, time

def good(output, wait):
    output.with_suffix(".warm").touch()
    wait()
    beside = sorted(path.name for path in output.parent.iterdir() if path.suffix in (".warm", ".busy", ".go"))
    output.with_suffix(".busy").touch()
    output.write_text(" ".join(beside))
    output.with_suffix(".busy").unlink()

def wrong(output, wait):
    wait()
    output.write_text("wrong")
    print("a wrong result", flush=True)
    return 1

def dies_early(output, wait):
    os._exit(3)

def silent(output, wait):
    wait()

def hangs(output, wait):
    wait()
    time.sleep(1000)
"""


@pytest.fixture
def script(monkeypatch, tmp_path):
    (tmp_path / "some_jobs.py").write_text(JOBS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.delitem(sys.modules, "sweep", raising=False)  # the tests have a package of that name
    yield importlib.import_module
    for name in ("some_jobs", "sweep"):
        sys.modules.pop(name, None)


def test_jobs_take_turns_and_a_failure_loses_only_its_own_report(script, tmp_path, capsys):
    refresh, results = script("refresh"), tmp_path / "benchmarks" / "results"
    kinds = {"wrong": "wrong", "first": "good", "dies_early": "dies_early", "silent": "silent", "last": "good"}
    jobs = {name: refresh.Job(f"{name}.json", getattr(script("some_jobs"), kind)) for name, kind in kinds.items()}
    results.mkdir(parents=True)
    for name in jobs:
        (results / f"{name}.json").write_text("old")
    answers = iter([False, False, True])

    def may_time():
        if answer := next(answers):
            (tmp_path / refresh.SCRATCH / "now.go").touch()
        return answer

    failed = refresh.refresh(jobs, tmp_path, 280, tmp_path / "new.tgz", may_time)
    assert sorted(failed) == ["dies_early", "silent", "wrong"]
    assert {name: (results / f"{name}.json").read_text() for name in jobs} == {
        name: "old" if name in failed else "first.warm last.warm now.go" for name in jobs
    }
    assert "a wrong result" in capsys.readouterr().out
    with tarfile.open(tmp_path / "new.tgz") as archive:
        names = set(archive.getnames())
    assert {name for name in names if name.startswith("benchmarks")} == {
        "benchmarks/results/first.json",
        "benchmarks/results/last.json",
    }
    assert {"build/results/wrong.json", "build/results/wrong.log"} <= names


def test_a_job_that_hangs_is_stopped(script, tmp_path):
    refresh = script("refresh")
    jobs = {"hangs": refresh.Job("hangs.json", script("some_jobs").hangs)}
    assert refresh.refresh(jobs, tmp_path, 1, None, lambda: True) == ["hangs"]


def test_every_published_report_has_a_job(script):
    files = {job.file for job in script("refresh_jobs").JOBS.values()}
    assert files == {"h100.json", *script("report").SECTIONS}
    assert files >= {path.name for path in script("report").RESULTS.iterdir()}


def test_the_sweep_has_every_head_size_and_group(script):
    points = script("sweep").points()
    sizes, groups = ([point for point in points if point.group == group] for group in ("size", "group"))
    assert [point.dim for point in sizes] == list(range(8, 257, 8))
    assert len({(point.batch, point.seq, point.heads) for point in sizes}) == 1
    assert [point.heads / point.kv_heads for point in groups] == list(range(1, 17))


@pytest.mark.parametrize(
    ("times", "verdict"),
    [
        ((1, 1.02, 1, 2), "No head size is more than 3% slower than a larger one."),
        ((1, 3, 2.5, 2), "16 takes 1.50 times as long as 32, 24 takes 1.25 times as long as 32."),
    ],
)
def test_the_sweep_names_each_head_that_is_slower_than_a_larger_one(script, times, verdict):
    by_size = dict(zip((8, 16, 24, 32), times, strict=True))
    report = {
        "cases": {size: {"clearhead": {"total_ms": time}} for size, time in by_size.items()},
        "shapes": {size: {"group": "size", "dim": size} for size in by_size},
    }
    assert script("report").verdict_on_heads(report).endswith(verdict)
