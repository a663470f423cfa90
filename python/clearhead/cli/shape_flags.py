"""The flags that describe a problem. `bench` takes those of a benchmark case, and `explain` all."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from clearhead.cli import spelling
from clearhead.cli.problems import Problem, running_totals
from clearhead.cli.spelling import count, integer, integers, number, one_of
from clearhead.cli.workloads import Workload

Flags = argparse._ArgumentGroup

_LAYOUTS = ("bshd", "sbhd", "bhsd", "thd")


def _option(flags: Flags, name: str, read: Callable[[str], Any], metavar: str, meaning: str) -> None:
    spellings = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])
    shown, *others = spellings
    action = flags.add_argument(shown, type=spelling.flag(read), metavar=metavar, help=meaning)
    for other in others:
        flags.add_argument(other, type=action.type or str, dest=action.dest, help=argparse.SUPPRESS)


def _switch(flags: Flags, name: str, meaning: str) -> None:
    flags.add_argument(f"--{name}", action="store_const", const=True, help=meaning)


def add_workload_flags(flags: Flags) -> None:
    _option(flags, "batch", count, "N", "sequences in a dense batch (default: 1)")
    _option(flags, "seq", count, "N", "their length; 8k is 8192")
    _option(flags, "lengths", integers, "LIST", "packed sequences in their place, such as 900,40,3k or 4x1k")
    _option(flags, "heads", count, "N", "query heads")
    _option(flags, "kv-heads", count, "N", "key and value heads (default: --heads)")
    _option(flags, "dim", count, "N", "head size")
    _option(flags, "value-dim", count, "N", "head size of the values (default: --dim)")
    _option(flags, "dtype", spelling.dtype, "TYPE", "such as bf16 or float16 (default: bf16)")
    _switch(flags, "causal", "hide the keys after the diagonal")
    _option(flags, "window", spelling.window, "LEFT[,RIGHT]", "keys seen on each side; RIGHT defaults to 0")
    _option(flags, "dropout", number, "RATE", "the share of probabilities to drop")
    _switch(flags, "deterministic", "ask for the same bits on every run")


def add_problem_flags(flags: Flags) -> None:
    _option(flags, "shape", _shape, "LIST", "q's shape in --layout, in place of --batch, --seq, --heads and --dim")
    _option(flags, "layout", one_of(_LAYOUTS), "NAME", "bshd, sbhd, bhsd or thd (default: bshd, or thd if packed)")
    add_workload_flags(flags)
    _option(flags, "kv-seq", count, "N", "the keys' length (default: --seq)")
    _option(flags, "kv-lengths", integers, "LIST", "the packed keys' lengths (default: --lengths)")
    _option(flags, "cu-seqlens", integers, "LIST", "running totals from 0, in place of --lengths")
    _option(flags, "page-size", count, "N", "the keys are in a cache with pages of this size; implies --inference")
    _option(flags, "align", one_of(("bottom_right", "top_left")), "CORNER", "bottom_right or top_left")
    _option(flags, "chunk", integer, "N", "attend within blocks of this many positions")
    _option(flags, "scale", number, "X", "multiplies the scores")
    _option(flags, "softcap", number, "X", "caps the scores")
    _switch(flags, "mask", "a boolean mask, [b, 1, sq, skv]")
    _option(flags, "ranges", count, "N", "a Mask with N ranges for each key")
    _option(flags, "indices", count, "N", "a Mask that lists N blocks of keys for each block of queries")
    _option(flags, "block", _block, "QUERIES,KEYS", "the size of those blocks (default: 1,1)")
    _switch(flags, "bias", "a learned bias, [1, h, sq, skv]")
    _switch(flags, "alibi", "ALiBi slopes")
    _switch(flags, "sinks", "learned sinks")


def _shape(text: str) -> tuple[int, ...]:
    return integers(spelling.word(text).removeprefix("torch.size").replace("x", ","))


def _block(text: str) -> tuple[int, ...]:
    if len(sides := _shape(text)) != 2 or min(sides) < 1:
        raise ValueError(f"{text!r} is no block; give its queries and keys, such as 1,4")
    return sides


def _given(arguments: argparse.Namespace, described: type) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(described))
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def _require(given: dict[str, Any], *names: str) -> None:
    if missing := [f"--{name}" for name in names if name not in given]:
        raise ValueError(
            f"the problem needs {' and '.join(missing)}, as in: --batch 2 --seq 4k --heads 16 --dim 128 "
            "(or, packed: --lengths 900,40,3k --heads 16 --dim 128)"
        )


def _forbid(given: dict[str, Any], names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if name in given:
            raise ValueError(f"--{name.replace('_', '-')} does not go with {reason}")


def workload(arguments: argparse.Namespace) -> Workload | None:
    """None if no flag describes one."""
    if not (given := _given(arguments, Workload)):
        return None
    if "lengths" in given:
        _forbid(given, ("batch", "seq"), "--lengths, which describes a pack")
        given["lengths"] = list(given["lengths"])
    else:
        _require(given, "seq")
        given.setdefault("batch", 1)
    _require(given, "heads", "dim")
    if "window" in given:
        given["window"], right = given["window"]
        if right != 0 or "causal" not in given:
            raise ValueError("the benchmark's windows are causal; give --window LEFT with --causal")
    return Workload(name="custom", **given)


def _take_shape(given: dict[str, Any], shape: tuple[int, ...]) -> None:
    _forbid(given, ("batch", "seq", "heads", "dim"), "--shape, which holds it")
    if (layout := given.get("layout")) is None:
        raise ValueError(f"--shape needs --layout, one of {', '.join(_LAYOUTS)}")
    if len(shape) != len(layout) or min(shape) < 1:
        raise ValueError(f"--shape is {list(shape)}, but layout {layout} needs {len(layout)} positive sizes")
    names = {"b": "batch", "s": "seq", "t": "seq", "h": "heads", "d": "dim"}
    given |= {names[axis]: size for axis, size in zip(layout, shape, strict=True)}


def _take_pack(given: dict[str, Any], arguments: argparse.Namespace) -> None:
    if arguments.lengths and arguments.cu_seqlens:
        raise ValueError("--lengths and --cu-seqlens say the same thing; give one")
    if min((0, *(arguments.lengths or ()), *(arguments.kv_lengths or ()))) < 0:
        raise ValueError("a length is negative; give each sequence's number of tokens")
    if given["layout"] != "thd":
        raise ValueError(f"packed sequences have layout thd, not {given['layout']}")
    _forbid(given, ("batch",), "packed sequences, whose lengths count them")
    given["cu_seqlens_q"] = arguments.cu_seqlens or running_totals(arguments.lengths)
    given.setdefault("seq", max(0, *given["cu_seqlens_q"]))
    if arguments.kv_lengths:
        given["cu_seqlens_kv"] = running_totals(arguments.kv_lengths)
        given.setdefault("kv_seq", sum(arguments.kv_lengths))
    if max(given["cu_seqlens_q"][-1], sum(arguments.kv_lengths or ())) >= 2**31:
        raise ValueError("the lengths add up to 2^31 or more; split the batch")


def _take_cache(given: dict[str, Any], arguments: argparse.Namespace) -> None:
    starts = given.pop("cu_seqlens_kv", given.get("cu_seqlens_q"))
    if starts is None:
        given["lengths_kv"] = (given.get("kv_seq", given["seq"]),) * given.get("batch", 1)
    else:
        given["lengths_kv"] = tuple(end - start for start, end in itertools.pairwise(starts))
        given["kv_seq"] = arguments.kv_seq or max((1, *given["lengths_kv"]))


def problem(arguments: argparse.Namespace) -> Problem:
    given = _given(arguments, Problem)
    is_packed = bool(arguments.lengths or arguments.cu_seqlens)
    if is_packed:
        given.setdefault("layout", "thd")
    if "ranges" in given:
        _forbid(given, ("mask", "indices", "block"), "--ranges, which is the call's mask")
    elif "indices" in given:
        _forbid(given, ("mask",), "--indices, which is the call's mask")
    elif "block" in given:
        raise ValueError("--block gives the size of the blocks that --indices lists; give both")
    if arguments.shape:
        _take_shape(given, arguments.shape)
    if is_packed:
        _take_pack(given, arguments)
    elif given.get("layout") == "thd" or arguments.kv_lengths:
        raise ValueError("packed sequences need --lengths or --cu-seqlens")
    _require(given, "seq", "heads", "dim")
    if "page_size" in given:
        _take_cache(given, arguments)
    return Problem(**given)
