"""`clearhead explain`."""

from __future__ import annotations

import argparse
import json
import re
from typing import Any

import torch

import clearhead
from clearhead._capture.file import LENGTHS
from clearhead._explain import explain_for
from clearhead._versions import cudnn_release, installed_cudnn
from clearhead.cli import reports, shape_flags, spelling

SUMMARY = "show the plan for a problem, on this machine or a named GPU, without running it"


def _machine(text: str) -> str:
    if match := re.fullmatch(r"cpu|(?:cuda:?)?(\d)|cuda", spelling.word(text)):
        return "cpu" if match[0] == "cpu" else f"cuda:{match[1] or 0}"
    return spelling.gpu(text)


def _cudnn(text: str) -> str:
    """From 9.19, v9.19.0.56, 91900 or none."""
    version = spelling.word(text).removeprefix("v")
    if re.fullmatch(r"\d{4,6}", version):
        return cudnn_release(int(version))
    if match := re.fullmatch(r"none|(\d\d?\.\d\d?)(\.\d\d?)?(\.\d+)?", version):
        return "none" if version == "none" else match[1] + (match[2] or ".0")
    raise ValueError(f"{text!r} is no version; give one such as 9.19, or none")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shape_flags.add_problem_flags(parser.add_argument_group("the problem"))
    where = parser.add_argument_group("where and how it runs")
    where.add_argument(
        "--gpu",
        type=spelling.flag(_machine),
        metavar="NAME",
        help="an architecture such as sm_103, a model such as B300, cuda:N or cpu (default: this machine's GPU or CPU)",
    )
    where.add_argument(
        "--cudnn",
        type=spelling.flag(_cudnn),
        metavar="VERSION",
        help="the cuDNN beside a named GPU, or none (default: the one that PyTorch has)",
    )
    where.add_argument("--backend", type=spelling.word, metavar="NAME", help="force this backend, or learn why not")
    where.add_argument("--inference", action="store_true", help="plan the forward alone")
    where.add_argument("--compiled", action="store_true", help="plan a call inside torch.compile")


def _where(arguments: argparse.Namespace) -> dict[str, Any]:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpu = arguments.gpu or ("cuda:0" if gpus else "cpu")
    if gpu.startswith("cuda:") and int(gpu[5:]) >= gpus:
        raise ValueError(f"--gpu is {gpu}, but PyTorch sees {reports.counted(gpus, 'GPU')}; name one such as sm_90")
    if not gpu.startswith("sm_"):
        if arguments.cudnn:
            raise ValueError("--cudnn describes another machine, so it needs a named GPU, such as --gpu sm_90")
        return {"gpu": gpu}
    cudnn = arguments.cudnn or installed_cudnn()
    return {"gpu": gpu, "cudnn": None if cudnn == "none" else cudnn}


def _title(where: dict[str, Any]) -> str:
    if "cudnn" in where:
        return str(where["gpu"]) + (f" with cuDNN {where['cudnn']}" if where["cudnn"] else " without cuDNN")
    return "this machine's " + ("CPU" if where["gpu"] == "cpu" else torch.cuda.get_device_name(where["gpu"]))


def run(arguments: argparse.Namespace) -> int:
    problem, where = shape_flags.problem(arguments), _where(arguments)
    try:
        call = problem.build("meta")
    except RuntimeError as error:
        raise ValueError(f"the problem is too large for PyTorch to describe: {error}") from None
    lengths: dict[str, Any] = {
        name: torch.tensor(values) for name in LENGTHS if (values := getattr(problem, name)) is not None
    }
    if lengths:  # a plan for meta tensors reads no values, so one for the CPU checks them
        stand_ins = (torch.empty(1).expand(x.shape) for x in (call.q, call.k, call.v))
        table = call.keywords.get("page_table")
        first_page = None if table is None else torch.zeros(1, dtype=table.dtype).expand(table.shape)
        clearhead.explain(*stand_ins, layout=problem.layout, backend="reference", page_table=first_page, **lengths)
    trains = not arguments.inference and problem.page_size is None
    with torch.set_grad_enabled(trains):
        q, k, v = (x.requires_grad_(trains) for x in (call.q, call.k, call.v))
        options = call.keywords | lengths | {"backend": arguments.backend, "compiled": arguments.compiled}
        plan = explain_for(q, k, v, **where, **options)

    shapes = {name: list(x.shape) for name, x in zip("qkv", (q, k, v), strict=True)}
    title = f"{'Training' if trains else 'Inference'} on {_title(where)}"
    described = f"{reports.listing(shapes)} in {problem.layout}, {problem.dtype}"
    report = reports.head("explain") | {"gpu": where["gpu"], "cudnn": where.get("cudnn")}
    report |= {"layout": problem.layout, "dtype": problem.dtype, "shapes": shapes, "plan": json.loads(plan.to_json())}
    reports.deliver(report, f"{title}\n{described}\n{plan}", arguments)
    return 0
