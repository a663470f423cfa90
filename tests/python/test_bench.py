"""`clearhead bench`: its report, its check of each result, its ratios and its refusals. No time is asserted."""

import json
import math
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import command, refusal

from clearhead.cli import bench, contenders, main, measure, ratios, recorded, workloads
from clearhead.cli.workloads import Workload

H100 = "NVIDIA H100 80GB HBM3"
REPORT_SCRIPT = Path(__file__).parents[2] / "benchmarks" / "report.py"
CASES = [
    {"name": "dense", "batch": 2, "seq": 600, "heads": 4, "kv_heads": 2, "dim": 64, "causal": True},
    {"name": "packed", "group": "other", "lengths": [30, 530, 1], "heads": 2, "dim": 64, "dropout": 0.1},
    {"name": "window", "batch": 1, "seq": 99, "heads": 1, "dim": 64, "causal": True, "window": 9, "dtype": "Float16"},
]


@pytest.fixture
def bench_file(tmp_path):
    def run(document, *flags):
        (tmp_path / "cases.json").write_text(json.dumps(document), encoding="utf-8-sig")
        output = tmp_path / "new" / "report.json"
        code = main(["bench", "--cases", str(tmp_path / "cases.json"), "--output", str(output), "--rounds=1", *flags])
        return code, json.loads(output.read_text())

    return run


def test_report_has_every_case_and_contender(bench_file, device, capsys):
    flags, peer = (["--backend", "cpu"], "sdpa") if device == "cpu" else (["--peers", "fa2"], "fa2")
    code, report = bench_file({"format": 1, "cases": CASES}, *flags)
    assert (code, report["format"], list(report["cases"])) == (0, 1, ["dense", "packed", "window"])
    assert all(result["clearhead"]["backward_ms"] > 0 for result in report["cases"].values())
    assert report["cases"]["dense"][peer].keys() == {"forward_ms", "backward_ms"}
    assert "fastest peer" in capsys.readouterr().out


def test_names_and_groups_select_cases(bench_file):
    _, report = bench_file(CASES, "other", "window", "--backend=cpu", "--peers=none")
    assert {name: list(result) for name, result in report["cases"].items()} == {
        "packed": ["clearhead"],
        "window": ["clearhead"],
    }


@pytest.mark.parametrize(
    ("broken", "mistake"),
    [("dense", {"causal": False}), ("packed", {"seed": 1}), ("dense", {"scale": 0.13})],
    ids=["visibility", "dropout_mask", "scale"],
)
def test_a_wrong_result_is_not_timed_and_stops_nothing(broken, mistake, bench_file, monkeypatch):
    right = contenders.keywords_of
    monkeypatch.setattr(
        contenders, "keywords_of", lambda case, x: right(case, x) | (mistake if case.name == broken else {})
    )
    code, report = bench_file(CASES, "--backend=cpu", "--peers=none")
    failed = report["cases"].pop(broken)["clearhead"]
    assert code == 1
    assert failed["error"].startswith("wrong result")
    assert "forward_ms" not in failed
    assert all("forward_ms" in result["clearhead"] for result in report["cases"].values())


def test_cases_after_a_lost_device_run_in_a_new_process(bench_file, monkeypatch):
    def fault(*_, **__):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(measure, "ours", fault)
    monkeypatch.setattr(measure.isolation, "device_is_lost", lambda _: True)
    code, report = bench_file(CASES, "dense", "window", "--backend=cpu", "--peers=none")
    assert code == 1
    assert "illegal memory access" in report["cases"]["dense"]["clearhead"]["error"]
    assert "forward_ms" in report["cases"]["window"]["clearhead"]


@pytest.mark.parametrize(
    ("document", "flags", "message"),
    [
        ({"format": 2, "cases": CASES}, [], "has format 2"),
        ([], [], "has no cases"),
        ([CASES[0] | {"head": 1}], [], "case 1: unknown field 'head'"),
        ([CASES[0] | {"seq": "600"}], [], "seq is '600'"),
        ([CASES[0] | {"kv_heads": 3}], [], "kv_heads is 3"),
        ([CASES[1] | {"window": 3}], [], "window is 3"),
        ([{"name": "x", "dim": 8}], [], "heads is None"),
        ([CASES[0], CASES[0]], [], "case 2: name 'dense' is taken"),
        (CASES, ["dens"], "no case or group is named 'dens'"),
        (CASES, ["--peers=fa5"], "--peers is 'fa5'"),
        (CASES, ["--rounds=0"], "--rounds is 0"),
    ],
)
def test_bad_input_is_named(document, flags, message, bench_file, capsys):
    with pytest.raises(SystemExit, match="2"):
        bench_file(document, *flags)
    assert message in capsys.readouterr().err


def times(forward, backward):
    return {"forward_ms": forward, "backward_ms": backward}


def test_ratios_are_to_the_fastest_peer_that_ran():
    first = {"clearhead": times(1, 1), "cudnn": times(1, 5), "fa2": times(3, 1), "fa3": {"error": "no dropout"}}
    second = {"clearhead": times(1, 1), "cudnn": times(8, 8)}
    failed = {"clearhead": {"error": "wrong"}, "cudnn": times(8, 8)}
    assert ratios.ratio(first) == 2
    assert ratios.mean_ratio([first, second]) == "4.00"
    assert ratios.mean_ratio([first, second, failed], "fa2") == "2.00 (1 of 3)"


def test_recorded_times_apply_only_to_their_gpu_and_shape():
    case = workloads.gpu_workloads()[0]
    namesake = Workload(name=case.name, batch=1, seq=8, heads=1, dim=8)
    assert recorded.times(H100, [case], ["fa4"]) == {case.name: {"fa4": {"total_ms": 0.706, "recorded": True}}}
    assert recorded.times(H100, [namesake], ["fa3", "fa4"]) == {}
    assert recorded.times("NVIDIA H100 PCIe", [case], ["fa3", "fa4"]) == {}


@pytest.mark.parametrize(
    ("gpu", "shown", "ratio"), [(H100, "0.161+0.575*  0.443*", 0.886), ("NVIDIA H200", "-  -", None)]
)
def test_absent_peers_take_their_recorded_times(gpu, shown, ratio, monkeypatch, capsys, tmp_path):
    def measure_all(cases, settings):
        assert settings.peers == []
        return ((case, {"clearhead": times(0.1, 0.4) | {"backend": "hopper"}}) for case in cases)

    monkeypatch.setattr(bench, "environment", lambda _: {"format": 1, "gpu": gpu})
    monkeypatch.setattr(bench, "measure_all", measure_all)
    monkeypatch.setattr(bench, "is_installed", lambda _: False)
    cases, path = bench.select(workloads.gpu_workloads(), ["d16-debug-model"]), tmp_path / "report.json"
    report = bench.run_cases(cases, measure.Settings(bench.Timer("cuda"), ["fa3", "fa4"]), path)
    assert ratios.ratio(report["cases"]["d16-debug-model"]) == ratio
    assert f"0.100+0.400  {shown}" in "  ".join(capsys.readouterr().out.split())
    assert command("compare", path, path).code == 0


def test_a_backend_that_cannot_run_is_refused_before_the_first_case():
    if torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    assert "the hopper backend cannot run here" in refusal("bench", "--backend=hopper")


def test_flops_count_visible_scores():
    visible = int(torch.ones(50, 50).tril().triu(-9).sum())
    case = Workload(name="x", batch=2, seq=50, heads=3, dim=8, value_dim=4, causal=True, window=9)
    assert math.isclose(case.flops(), 3.5 * 2 * (2 * 3 * visible) * (8 + 4))


def test_report_script_makes_the_table_and_the_chart(tmp_path):
    pytest.importorskip("matplotlib")
    result = {"clearhead": times(1, 2), "fa2": times(3, 6), "fa3": times(2, 4)}
    report = {"format": 1, "gpu": H100, "cases": {"d128-4k": result}}
    (tmp_path / "h100.json").write_text(json.dumps(report))
    command = [sys.executable, REPORT_SCRIPT, tmp_path / "h100.json", "--chart", tmp_path / "chart.svg"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "| d128-4k | 3.000 | - | 9.000 | 6.000 | **2.964**† | 0.99 | 641 | 80% |" in output
    assert all(f">{label}<" in (tmp_path / "chart.svg").read_text() for label in ("FA3", "FA4 (recorded)"))


def test_the_published_figures_are_those_of_the_report():
    script = runpy.run_path(str(REPORT_SCRIPT))
    _, cases, results = script["read"](REPORT_SCRIPT.with_name("results") / "h100.json")
    pages = script["pages"](cases, results)
    assert {"README.md", "performance.md"} <= {path.name for path in pages}
    stale = [path.name for path, text in pages.items() if path.read_text() != text]
    assert not stale, "run benchmarks/report.py --publish"


OWN_CASE = ["--lengths=40,2x9", "--heads=2", "--dim=16", "--causal", "--dtype=Float", "--backend=CPU", "--rounds=3"]


def test_flags_describe_a_case_and_json_is_all_that_is_printed():
    outcome = command("bench", *OWN_CASE, "--json")
    report = outcome.report
    assert (report["shapes"]["custom"]["lengths"], report["shapes"]["custom"]["dtype"]) == ([40, 9, 9], "fp32")
    details = report["details"]["custom"]["clearhead"]
    assert sorted(details["forward_ms"])[1] == report["cases"]["custom"]["clearhead"]["forward_ms"]
    assert 0 < details["errors"]["dq"]["error"] < details["errors"]["dq"]["limit"]
    assert report["complete"]
    assert "past the mark, Clearhead is faster" in outcome.err


def test_chart_names_the_cases_and_peers(tmp_path):
    pytest.importorskip("matplotlib")
    assert command("bench", *OWN_CASE, "--chart", tmp_path / "chart.SVG").code == 0
    assert all(f">{name}<" in (tmp_path / "chart.SVG").read_text() for name in ("custom", "PyTorch SDPA"))


def test_bars_are_in_proportion():
    cases = [Workload(name=name, batch=1, seq=8, heads=1, dim=8) for name in "ab"]
    results = {name: {"clearhead": times(2, 2), "fa2": times(peer, peer)} for name, peer in (("a", 1), ("b", 3))}
    bars = ratios.Table(cases, ["fa2"]).bars(results)[-2:]
    assert bars == ["a        0.50 " + "#" * 10 + " " * 10 + "|", "b        1.50 " + "#" * 20 + "|" + "#" * 10]


def test_a_terminal_shows_progress(bench_file, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    bench_file(CASES, "WINDOW", "--backend=cpu", "--peers=none")
    assert "1/1 window" in capsys.readouterr().err


def test_case_files_take_ordinary_spellings(tmp_path):
    text = '{"Format": 1,\r\n"CASES": [{"Name": "x", "Lengths": [3], "HEADS": 2,\r\n'
    text += '"KV-heads": 1, "dim": 8.0, "dropout": null, "dtype": "Half"}]}'
    (tmp_path / "cases.json").write_text(text, encoding="utf-16")
    expected = Workload(name="x", lengths=[3], heads=2, kv_heads=1, dim=8, dtype="fp16")
    assert workloads.read_workloads(tmp_path / "cases.json") == [expected]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([*OWN_CASE, "dense"], "describe a case of their own"),
        ([*OWN_CASE, "--seq=8"], "--seq does not go with --lengths"),
        ([*OWN_CASE, "--window=3,3"], "windows are causal"),
        ([*OWN_CASE, "--chart=x.gif"], "end its name with one of .svg"),
        (["--backend=flash"], "--backend is 'flash'; choose from hopper"),
        (["--causal"], "needs --seq"),
    ],
)
def test_bad_flags_are_named(flags, message):
    assert message in refusal("bench", *flags)
