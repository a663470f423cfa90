"""The backends, the devices they run on, and what each is meant to take."""

from typing import NamedTuple

import torch

HALVES = (torch.bfloat16, torch.float16)


class Target(NamedTuple):
    backend: str
    device: str
    dtypes: tuple
    largest_head: int
    lacks: tuple = ()  # fields of a Case that must keep their defaults
    refusals: str | None = None  # matches the limits that it states; a test that meets one is skipped
    largest_value: int | None = None  # if below largest_head

    @property
    def id(self):
        return f"reference_{self.device}" if self.backend == "reference" else self.backend

    def takes(self, case):
        if any(getattr(case, feature) for feature in self.lacks):
            return False
        fits = case.dim <= self.largest_head and (case.value_dim or case.dim) <= (
            self.largest_value or self.largest_head
        )
        return case.dtype in self.dtypes and fits


# cuDNN takes dropout too, but with a mask that the oracle does not know. test_cudnn.py reads that mask out.
CUDNN_LACKS = ("mask", "bias", "softcap", "alibi", "chunk", "deterministic", "max_logit", "dropout")
CUDNN_REFUSALS = (
    r"takes no ([Mm]ask|bias|softcap|alibi_slopes|chunk|deterministic)|(largest|maximum) logit|positive scale"
    r"|multiples of 16|unequal head sizes|takes up to \d+ (sequences|heads)|takes on sm_\d+ only dense"
    r"|takes no pieces of sequences|the LSE has a gradient, which cuDNN"
)

TARGETS = (
    Target("hopper", "cuda", HALVES, 576, largest_value=512),
    Target("ampere", "cuda", (*HALVES, torch.float32), 512),
    Target("cudnn", "cuda", HALVES, 256, CUDNN_LACKS, CUDNN_REFUSALS),
    Target("cpu", "cpu", (*HALVES, torch.float32), 512),
    Target("reference", "cuda", (*HALVES, torch.float32, torch.float64), 1024),
    Target("reference", "cpu", (*HALVES, torch.float32, torch.float64), 1024),
)
