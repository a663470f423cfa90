"""CLEARHEAD_CAPTURE, and `clearhead replay` on what it writes."""

import itertools
import json
import math
import os
import zipfile

import pytest
import torch
from cases import Case, named
from commands import STORED, command, python, refusal
from drawn_masks import Pattern

import clearhead
from clearhead._capture import file as _capture_file
from clearhead._capture import recorder as _capture
from clearhead._capture.file import CaptureFile
from clearhead.cli import captured


@pytest.fixture
def watch(tmp_path, monkeypatch):
    """Turns captures on in this process, and gives a function that lists them."""
    monkeypatch.setattr(_capture, "_numbers", itertools.count(1))
    monkeypatch.setattr(_capture, "settings", _capture.Settings(None))
    monkeypatch.setattr("clearhead._call.observers._always", False)  # restored afterwards
    monkeypatch.setattr("clearhead._derivatives.batching._replayable", False)
    monkeypatch.setenv("CLEARHEAD_CAPTURE", str(tmp_path / "captures"))
    with torch.library._scoped_library("clearhead", "FRAGMENT") as library:
        monkeypatch.setattr(_capture, "_library", library)
        _capture.start()
        yield lambda: sorted((tmp_path / "captures").glob("*"))


def overflow(**options):
    """Finite inputs whose scores are not."""
    q = torch.full((1, 8, 2, 16), 3e38)
    return clearhead.attention(q, q, q, layout="bshd", **options)


def fail_after_launch(monkeypatch, pass_name):
    """As a kernel's fault would, which shows at the wait that follows it."""
    waits = itertools.count(1)

    def wait(watch):
        if watch.pass_name == pass_name and next(waits) == 2:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(_capture._Watch, "_wait", wait)


def test_a_sound_call_is_unchanged_and_writes_nothing(watch, device):
    call = Case(pack=(20, 9), tail=3, dropout=0.1, deterministic=True).build(device)
    watched = call.run()
    with _capture.suspended():
        torch.testing.assert_close(watched, call.run(), rtol=0, atol=0)
    assert watch() == []


def test_nan_from_finite_inputs_is_captured_without_values(watch, caplog):
    assert overflow(dropout=0.25, seed=77).isnan().any()
    (path,) = watch()
    record = json.loads(path.read_text())
    assert (record["pass"], record["failure"]["kind"], record["plan"]["backend"]) == ("forward", "nan", "cpu")
    assert record["versions"]["torch"] == torch.__version__
    assert {name: x["values"] for name, x in record["tensors"].items()} == dict.fromkeys("qkv") | {"seed": [77]}
    assert f"clearhead replay {path}" in caplog.text
    outcome = command("replay", path)
    assert outcome.code == 0
    assert "capture with CLEARHEAD_CAPTURE_VALUES=1" in outcome.out


def test_an_instance_of_a_vmap_with_dropout_can_be_replayed(watch):
    torch.vmap(lambda seed: overflow(dropout=0.25, seed=seed))(torch.tensor([77, 78]))
    assert [json.loads(path.read_text())["tensors"]["seed"]["values"] for path in watch()] == [[77], [78]]
    assert command("replay", watch()[0]).code == 0


def test_stored_values_reproduce_the_nan(watch):
    _capture.settings.with_values = True
    overflow()
    outcome = command("replay", *watch(), "--backend=cpu", "--json")
    assert (outcome.code, outcome.report["backends"]["cpu"]["status"]) == (1, "wrong")
    assert outcome.report["backends"]["cpu"]["message"].startswith("The inputs are too large for their type")
    assert len(watch()) == 1


@pytest.mark.parametrize("poisoned", ["q", "k", "v", "grad_out", "bias"])
def test_nan_that_was_given_is_not_captured(poisoned, watch):
    call = Case(queries=8, bias="qk").build("cpu")
    call.keywords.get(poisoned, getattr(call, poisoned, None)).detach().flatten()[0] = math.nan
    assert call.run()["dq"].isnan().any()
    assert watch() == []


@named(
    {
        "packed": Case(pack=(6, 5), lengths_q=(4, 5), tail=2, dtype=torch.float32),
        "padded": Case(batch=2, queries=6, lengths_q=(6, 2), lengths_kv=(3, 6), layout="sbhd", dtype=torch.float32),
    }
)
def test_nan_in_padding_does_not_hide_a_fault(case, watch):
    call = case.build("cpu")
    for x in (call.q, call.k):
        x.copy_(x.sign().add_(x * 0).mul_(3e38))
    assert call.q.isnan().any()
    call.run()
    assert [CaptureFile(path).record["pass"] for path in watch()] == ["forward"]


@named(
    {
        "packed": Case(pack=(20, 0, 9), pack_kv=(5, 3, 30), memory="offset1", dropout=0.3, sinks=torch.float32),
        "dense": Case(
            batch=2, queries=9, memory="wide", mask="b1qk", bias="hqk", alibi="h", window=(4, 1), grad_lse=True
        ),
    }
)
def test_a_backward_comes_back_as_it_was(case, watch, monkeypatch, device):
    _capture.settings.with_values = True
    fail_after_launch(monkeypatch, "backward")
    call = case.but(deterministic=True).build(device)
    call.grad_out = call.grad_out[..., :1].expand_as(call.grad_out)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        call.run()
    (path,) = watch()
    rebuilt = captured.rebuild(CaptureFile(path), device)
    for name in ("q", "k", "v", "grad_out"):
        before, after = getattr(call, name), getattr(rebuilt, name)
        assert (after.stride(), after.data_ptr() % 16) == (before.stride(), before.data_ptr() % 16)
    torch.testing.assert_close(rebuilt.run(), call.run(), rtol=0, atol=0)
    outcome = command("replay", path, "--backend=cpu,reference", "--json")
    assert {name: x["status"] for name, x in outcome.report["backends"].items()} == {
        "cpu": "right",
        "reference": "right",
    }


MASKED = {
    "ranges": Case(pack=(20, 0, 9), mask=Pattern("ranges", "scattered", "1h", entries=2)),
    "indices": Case(batch=2, queries=9, mask=Pattern("indices", "scattered", "b1", entries=2, block=(2, 3))),
    "function": Case(queries=140, dim=8, mask=Pattern("function")),
}


@named(MASKED)
@pytest.mark.parametrize("kept", ["listed", "stored", "lost"])
def test_a_mask_comes_back_or_is_said_to_be_lost(case, kept, watch, monkeypatch):
    _capture.settings.with_values = kept == "stored"
    if kept != "listed":
        monkeypatch.setattr(_capture, "MOST_LISTED_VALUES", 4)
    fail_after_launch(monkeypatch, "backward")
    call = case.build("cpu")
    with pytest.raises(RuntimeError, match="illegal memory access"):
        call.run()
    (path,) = watch()
    sizes = (case.queries or len(call.q),) * 2
    rebuilt = captured.rebuild(CaptureFile(path), "cpu").keywords["mask"]
    assert torch.equal(rebuilt.to_dense(*sizes), call.keywords["mask"].to_dense(*sizes)) == (kept != "lost")
    outcome = command("replay", path)
    assert (outcome.code, "lacks the Mask's lists" in outcome.out) == (0, kept == "lost")


@pytest.mark.parametrize("damage", [{"mask_block_keys": 0}, {"mask_block_queries": "2"}])
def test_a_damaged_mask_is_named(damage, watch):
    overflow(mask=clearhead.Mask.from_indices(torch.zeros(1, 1, 8, 1, dtype=torch.int32)))
    (path,) = watch()
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"options": record["options"] | damage}))
    assert "its mask is invalid" in refusal("replay", path)


def test_a_context_parallel_shard_replays_at_its_positions(watch, monkeypatch):
    fail_after_launch(monkeypatch, "forward")
    call = Case(pack=(20, 9), window=(12, 2), alibi="h", dropout=0.3).build("cpu")
    keywords = call.keywords | {"placements": torch.tensor([[40, 30, 0], [3, 0, -2]], dtype=torch.int32)}
    with pytest.raises(RuntimeError, match="illegal memory access"):
        captured._Rerun(call.q, call.k, call.v, keywords, call.grad_out).run()
    report = command("replay", *watch(), "--json").report
    assert report["capture"]["tensors"]["placements"]["values"] == [40, 30, 0, 3, 0, -2]
    assert report["backends"]["cpu"]["status"] == "right"


def test_the_variable_alone_turns_captures_on(tmp_path):
    program = (
        "import torch, clearhead; q = torch.full((1, 8, 2, 16), 3e38); clearhead.attention(q, q, q, layout='bshd')"
    )
    finished = python("-c", program, CLEARHEAD_CAPTURE=tmp_path / "new", CLEARHEAD_CAPTURE_VALUES="True")
    (path,) = (tmp_path / "new").glob("rank0-*-forward.zip")
    assert (finished.returncode, finished.stdout.count(f"clearhead replay {path}")) == (0, 1)


def test_compiled_calls_are_captured(watch):
    torch.compile(overflow, backend="aot_eager", fullgraph=True)()
    assert len(watch()) == 1


def test_names_hold_the_rank_and_their_number_is_bounded(watch, monkeypatch):
    for rank in range(_capture.MOST_CAPTURES + 2):
        monkeypatch.setenv("RANK", str(rank // 2))
        overflow()
    ranks = [(path.name[:6], CaptureFile(path).record["rank"]) for path in watch()]
    assert ranks == [(f"rank{rank // 2}-", rank // 2) for rank in range(_capture.MOST_CAPTURES)]
    assert f"{watch()[0]}, the earliest of 10" in command("replay", watch()[0].parent).err


def test_a_failed_write_leaves_no_file_and_the_passs_own_error(watch, monkeypatch, caplog):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ValueError, match="chunk"):
        overflow(chunk=-3)
    assert watch() == []
    assert "No capture could be written: [Errno 28] No space left" in caplog.text


def test_values_that_cannot_be_read_still_leave_the_record(watch, monkeypatch):
    def lost(_):
        raise RuntimeError("CUDA error: device-side assert triggered")

    _capture.settings.with_values = True
    monkeypatch.setattr(_capture_file, "_raw_bytes", lost)
    overflow()
    (path,) = watch()
    assert path.suffix == ".json"
    assert "The values could not be stored: CUDA error" in command("replay", path).out


STICKY = """
import sys, torch, clearhead
from clearhead._capture import recorder as _capture
q = torch.randn(300, 2, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
starts, seed = torch.tensor([0, 100, 300], device="cuda"), torch.tensor([77], device="cuda")
index, table = torch.tensor([9], device="cuda"), torch.ones(3, device="cuda")
table[index * 0]
attend = lambda: clearhead.attention(q, q, q, layout="thd", cu_seqlens_q=starts, dropout=0.1, seed=seed)
out, grad = attend(), torch.ones_like(q)
if sys.argv[1] == "before":
    torch.cuda._sleep(10**9)  # so that the call begins before the assertion fires
    table[index]
    attend()
run = _capture._Watch.run
_capture._Watch.run = lambda watch, launch: run(watch, lambda: (launch(), table[index])[0])
out.backward(grad)
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("when", "kind", "starts"), [("during", "error", [0, 100, 300]), ("before", "earlier_error", None)]
)
def test_a_sticky_cuda_error_leaves_a_capture(when, kind, starts, tmp_path):
    finished = python("-c", STICKY, when, CLEARHEAD_CAPTURE=tmp_path, CLEARHEAD_CAPTURE_VALUES="On")
    assert finished.returncode != 0
    assert "clearhead replay" in finished.stdout, finished.stdout
    (path,) = tmp_path.iterdir()
    capture = CaptureFile(path)
    assert (capture.record["failure"]["kind"], capture.tensors["cu_seqlens_q"].values) == (kind, starts)
    assert "device-side assert" in capture.record["failure"]["message"]
    assert capture.record["versions"]["gpu"] == torch.cuda.get_device_name()
    outcome = command("replay", path, "--backend=ampere,cpu")
    assert outcome.code == 0, outcome.out


def test_replay_points_past_a_call_that_met_a_lost_gpu():
    out = command("replay", STORED / "capture-1-lost-gpu.json").out
    assert "The GPU had failed before the call: CUDA error: device-side assert triggered" in out
    assert "cu_seqlens_q, seed could not be read from the GPU" in out
    assert "The fault lies in earlier GPU work" in out


@pytest.mark.gpu
def test_graphs_can_be_recorded_while_watching(watch):
    q = torch.randn(1, 64, 2, 64, dtype=torch.bfloat16, device="cuda")
    expected, graph = clearhead.attention(q, q, q, layout="bshd"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = clearhead.attention(q, q, q, layout="bshd")
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.parametrize(
    ("variables", "said"),
    [({"CLEARHEAD_CAPTURE_VALUES": "all"}, "Set it to 1 or 0"), ({"CLEARHEAD_CAPTURE": __file__}, "Name a directory")],
)
def test_bad_settings_are_named(variables, said, monkeypatch, tmp_path):
    for name, value in ({"CLEARHEAD_CAPTURE": str(tmp_path)} | variables).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=said):
        _capture.start()


def edited(tmp_path, edit):
    record = json.loads((STORED / "capture-1.json").read_text())
    edit(record)
    (tmp_path / "edited.json").write_text(json.dumps(record))
    return tmp_path / "edited.json"


def unlisted(name, shape, strides):
    def edit(record):
        tensors = record["tensors"]
        tensors[name] = tensors.get(name, tensors["seed"]) | {"shape": shape, "strides": strides, "values": None}

    return edit


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda x: x.update(format=2), "has format 2; this release reads format 1"),
        (lambda x: x.update(kind="verify"), "is no capture"),
        (lambda x: x.pop("options"), "its options is missing"),
        (lambda x: x["tensors"].pop("k"), "its tensors.k is missing"),
        (lambda x: x["tensors"]["q"].update(dtype="load"), "tensors.q.dtype"),
        (lambda x: x["tensors"]["q"].update(strides=[1, -1, 1]), "tensors.q.strides"),
        (lambda x: x["tensors"]["cu_seqlens_q"].update(values=[0]), "tensors.cu_seqlens_q.values"),
        (lambda x: x["tensors"]["q"].update(shape=[2**40, 2, 64]), "too large to replay here"),
        (lambda x: x["tensors"]["v"].update(strides=[2**50, 64, 1]), "too large to replay here"),
        (unlisted("cu_seqlens_q", [2**31], [0]), "cu_seqlens_q has shape [2147483648], and no call has more"),
        (unlisted("lengths_kv", [2**31, 0], [0, 0]), "lengths_kv has shape [2147483648, 0]"),
        (unlisted("seed", [2**20, 2**20], [0, 0]), "too large to replay here"),
        (unlisted("placements", [2**40, 3], [0, 0]), "too large to replay here"),
        (unlisted("mask", [2**21, 2**21], [1, 1]), "too large to replay here"),
        (unlisted("grad_out", [2**40, 2, 8], [0, 0, 0]), "too large to replay here"),
        (unlisted("v", [0, 2, 2**40], [0, 0, 0]), "too large to replay here"),
        (lambda x: x["tensors"]["q"].update(shape=[1e10, 2, 8]), "tensors.q.shape"),
        (lambda x: x.update(host=json.loads("[" * 600 + "]" * 600)), "more than 32 deep"),
        (lambda x: x["options"].update(casual=True), "has the option 'casual', which this release lacks"),
    ],
)
def test_a_damaged_or_oversized_record_is_refused(edit, said, tmp_path):
    assert said in refusal("replay", edited(tmp_path, edit))


def test_replay_names_an_invalid_call(tmp_path):
    outcome = command("replay", edited(tmp_path, lambda x: x["tensors"]["q"].update(dtype="int32")))
    assert (outcome.code, "Cause: q has dtype int32" in outcome.out) == (1, True)


def test_no_wrong_value_in_a_record_ends_in_a_traceback(tmp_path):
    record = json.loads((STORED / "capture-1.json").read_text())
    places = [(key,) for key in record] + [("options", key) for key in record["options"]]
    places += [("tensors", name, key) for name in ("q", "seed") for key in record["tensors"][name]]
    for (*parents, key), wrong in itertools.product(places, ("x", [[]])):

        def edit(entry, parents=parents, key=key, wrong=wrong):
            entry["tensors"]["cu_seqlens_q"]["values"][0] = 1  # so that nothing has to run
            for parent in parents:
                entry = entry[parent]
            entry[key] = wrong

        assert command("replay", edited(tmp_path, edit)).code in (1, 2)


def test_a_damaged_or_oversized_file_is_refused(tmp_path):
    def said(data):
        (tmp_path / "file").write_bytes(data)
        return refusal("replay", tmp_path / "file")

    text, archive = (STORED / "capture-1.json").read_bytes(), (STORED / "capture-1.zip").read_bytes()
    middle = archive.index(b"q.bin") + 100
    assert "is damaged, or is no capture" in said(text[:-30])
    assert "is damaged, or is no capture" in said(b"")
    assert "cut short or altered" in said(archive[:-30])
    assert "Bad CRC-32 for file 'q.bin'" in said(archive[:middle] + b"flip" + archive[middle + 4 :])
    assert "has the key 'rank' twice" in said(text.replace(b'"rank": 3', b'"rank": 3, "rank": 4'))
    assert "at most 64 MiB" in said(text + b" " * _capture_file.LARGEST_RECORD)
    assert "holds no capture" in refusal("replay", tmp_path)
    assert "No such file" in refusal("replay", tmp_path / "absent")

    with zipfile.ZipFile(STORED / "capture-1.zip") as source, zipfile.ZipFile(tmp_path / "long.zip", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name) * (2 if name == "k.bin" else 1))
    assert "is damaged: k.bin has" in refusal("replay", tmp_path / "long.zip")


def test_a_stored_capture_with_every_option_replays_with_them():
    path = STORED / "capture-1-options.zip"
    keywords = captured.rebuild(CaptureFile(path), "cpu").keywords
    options = {"window": [3, 1], "chunk": 6, "align": "top_left", "scale": 0.5, "softcap": 9.0, "dropout": 0.25}
    options |= {"head_offset": 4, "sequence_offset": 2, "deterministic": True, "return_max_logit": True}
    assert {name: keywords[name] for name in options} == options
    assert (keywords["bias"].requires_grad, keywords["lengths_kv"].tolist(), keywords["max_seqlen_hint"]) == (
        True,
        [7, 4],
        7,
    )
    assert command("replay", path, "--json").report["backends"]["cpu"]["status"] == "right"
