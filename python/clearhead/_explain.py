"""Which backend a call would use, and why."""

import dataclasses
import inspect
import json
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from clearhead._attention import attention
from clearhead._call.arguments import arguments_of
from clearhead._call.table import EXPLAIN, Arguments, Operator

_JSON_VERSION = 1
_EXPLAIN_AT = Operator("_explain_at", "str place, int cudnn_version")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """What `explain` returns.

    Attributes:
        backend: The backend that runs both passes.
        kernels: The kernel family that runs the "forward" and the "backward", with its head-size class. The
            latter is None in inference.
        rejected: The reason for every other backend.
        notes: Copies, padding, slow paths and likely mistakes, each with its fix.
        workspace_bytes: The scratch memory of whichever pass needs more; in inference, of the forward.
    """

    backend: str
    kernels: dict[str, str | None]
    rejected: dict[str, str]
    notes: list[str]
    workspace_bytes: int

    def to_json(self) -> str:
        """The attributes as a JSON object, with the format's "version"."""
        return json.dumps({"version": _JSON_VERSION, **dataclasses.asdict(self)}, indent=2)

    def __str__(self) -> str:
        kernels = ", ".join(f"{name} {family or 'none'}" for name, family in self.kernels.items())
        lines = [f"backend: {self.backend}", f"kernels: {kernels}"]
        lines += [f"workspace: {self.workspace_bytes / 2**20:.2f} MiB", "passed over:"]
        lines += [f"  {name}: {reason}" for name, reason in self.rejected.items()]
        if self.notes:
            lines += ["notes:", *(f"  {note}" for note in self.notes)]
        return "\n".join(lines)


def _by_name(q: Tensor, k: Tensor, v: Tensor | int, options: dict[str, Any]) -> Arguments:
    inspect.signature(attention).bind(q, k, v, **options)  # refuses what `attention` lacks or needs
    return arguments_of(q, k, v, options, dry_run=True)


def plan_of(arguments: Mapping[str, Any], operator: Operator = EXPLAIN) -> Plan:
    """The plan for either pass's arguments."""
    backend, forward, backward, names, reasons, notes, workspace_bytes = operator(arguments)
    return Plan(
        backend=backend,
        kernels={"forward": forward, "backward": backward or None},
        rejected=dict(zip(names, reasons, strict=True)),
        notes=notes,
        workspace_bytes=workspace_bytes,
    )


def explain(q: Tensor, k: Tensor, v: Tensor | int, **options: Any) -> Plan:
    """The plan for `attention` with the same arguments. Raises as that would, but runs nothing and draws no seed."""
    return plan_of(_by_name(q, k, v, options))


def _version_number(cudnn: str) -> int:
    parts = re.fullmatch(r"(\d{1,2})\.(\d{1,2})(?:\.(\d{1,2})(?:\.\d+)?)?", cudnn.strip())
    if parts is None or int(parts[1]) == 0:
        raise ValueError(f"clearhead: cudnn is '{cudnn}'. Give a version such as 9.19 or 9.19.0.")
    return 10000 * int(parts[1]) + 100 * int(parts[2]) + int(parts[3] or 0)


def explain_for(
    q: Tensor, k: Tensor, v: Tensor | int, *, gpu: str, cudnn: str | None = None, compiled: bool = False, **options: Any
) -> Plan:
    """The plan if all the tensors, which may be on meta, were elsewhere.

    Args:
        gpu: "cpu", a GPU of this machine such as "cuda:0", or one that need not exist, such as "sm_103".
        cudnn: The version of cuDNN beside that last kind, or None for none.
        compiled: Plans as for a call under torch.compile.
    """
    where = {"place": gpu, "cudnn_version": 0 if cudnn is None else _version_number(cudnn), "compiled": compiled}
    return plan_of(_by_name(q, k, v, options) | where, _EXPLAIN_AT)
