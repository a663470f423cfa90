"""The backends, the devices they run on, and what each is meant to take."""

from typing import NamedTuple

import torch

HALVES = (torch.bfloat16, torch.float16)


class Target(NamedTuple):
    backend: str
    device: str
    dtypes: tuple
    largest_head: int

    @property
    def id(self):
        return f"reference_{self.device}" if self.backend == "reference" else self.backend

    def takes(self, case):
        return case.dtype in self.dtypes and max(case.dim, case.value_dim or 0) <= self.largest_head


TARGETS = (
    Target("hopper", "cuda", HALVES, 256),
    Target("ampere", "cuda", (*HALVES, torch.float32), 512),
    Target("cpu", "cpu", (*HALVES, torch.float32), 512),
    Target("reference", "cuda", (*HALVES, torch.float32, torch.float64), 1024),
    Target("reference", "cpu", (*HALVES, torch.float32, torch.float64), 1024),
)
