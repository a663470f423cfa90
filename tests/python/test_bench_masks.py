"""benchmarks/masks.py: that both sides get the same mask, and that its check would see otherwise."""

import dataclasses
import importlib
from pathlib import Path

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from clearhead._masks.lists import sees
from clearhead._masks.mask import lists_of
from clearhead.cli.timing import Timer

NAMES = "shared-prefix prefix-lm image-spans block-diffusion frame-causal global-window neighbourhood top-blocks"


@pytest.fixture
def masks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    script = importlib.import_module("masks")
    monkeypatch.setattr(script, "DEVICE", "cpu")
    return script


def small_case(masks, window=70):
    cases = importlib.import_module("mask_cases")
    key = cases.positions(700, "cpu")
    build = cases.seen_between(key, key + window)
    return masks.MaskCase("small", 700, 4, 2, lambda b, h, q, k: (k <= q) & (q - k < 70), build)


@pytest.mark.parametrize("name", NAMES.split())
def test_each_mask_is_its_mask_mod(masks, name):
    case = masks.CASES[name]("cpu")
    queries, keys = torch.arange(case.tokens - 1, 0, -257), torch.arange(case.tokens)
    heads = torch.arange(case.heads if case.per_head else 1)
    assert case.name == name
    assert torch.equal(sees(lists_of(case.build()), queries, keys)[0], case.visible(heads, queries))


def test_a_mask_that_is_off_by_one_key_is_not_timed(masks):
    right, wrong = (masks.enter(small_case(masks, window)).time(Timer("cpu", 1, 1))["clearhead"] for window in (70, 71))
    assert right["forward_ms"] > 0
    assert "differ from the mask_mod" in wrong["error"]
    assert "forward_ms" not in wrong


def test_flex_attention_gets_its_usual_block_mask(masks):
    case = dataclasses.replace(small_case(masks), mask_mod=lambda b, h, q, k: k <= q + 50 * h, per_head=True)
    made, usual = masks.block_mask(case, "cpu"), create_block_mask(case.mask_mod, None, 4, 700, 700, "cpu")
    for ours, theirs in zip(made.as_tuple(), usual.as_tuple(), strict=True):
        assert torch.equal(ours, theirs) if isinstance(theirs, torch.Tensor) else ours == theirs


def test_the_report_makes_its_tables(masks, monkeypatch, tmp_path):
    case = small_case(masks)
    monkeypatch.setattr(masks, "CASES", {"small": lambda _: case})
    monkeypatch.setattr(masks, "from_ranges_ms", lambda: 0.05)
    sizes = {"tokens": 2**20, "mask_bytes": 2**23, "extra_bytes": 2**29, "extra_bytes_with_cu_seqlens": 2**28}
    monkeypatch.setattr(masks, "million_tokens", lambda: sizes)
    packed = masks.Workload(name="packed-docs", lengths=[90, 1, 200], heads=2, dim=16, causal=True)
    monkeypatch.setattr(masks, "gpu_workloads", lambda: [packed])
    masks.time_all({"small": masks.enter(case)}, masks.enter_packed_docs(), Timer("cpu", 1, 1), tmp_path / "out.json")

    report = masks.reports.read_json(tmp_path / "out.json")
    report["cases"]["small"]["clearhead"] |= {"forward_ms": 1, "backward_ms": 2}
    report["cases"]["small"]["flex"] = {"forward_ms": 2, "backward_ms": 4}
    times, costs = importlib.import_module("report").mask_tables(report)
    assert "| small | 9.5% | 3.00 | 0 | 6.00 (2.00) |" in times
    assert "| A mask of documents over 1,048,576 tokens | 8.0 MiB |" in costs
