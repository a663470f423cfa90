"""Which backend a call would use, and why."""

import dataclasses
import inspect
import json
from typing import Any

from torch import Tensor

from clearhead import _operators
from clearhead._arguments import operator_arguments
from clearhead._attention import attention

_JSON_VERSION = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """What `explain` returns.

    Attributes:
        backend: The backend that runs both passes.
        rejected: The reason for every other backend.
        notes: Copies, padding, slow paths and likely mistakes, each with its fix.
        workspace_bytes: The scratch memory of whichever pass needs more.
    """

    backend: str
    rejected: dict[str, str]
    notes: list[str]
    workspace_bytes: int

    def to_json(self) -> str:
        """The attributes as a JSON object, with the format's "version"."""
        return json.dumps({"version": _JSON_VERSION, **dataclasses.asdict(self)}, indent=2)

    def __str__(self) -> str:
        lines = [f"backend: {self.backend}", f"workspace: {self.workspace_bytes / 2**20:.2f} MiB", "passed over:"]
        lines += [f"  {name}: {reason}" for name, reason in self.rejected.items()]
        if self.notes:
            lines += ["notes:", *(f"  {note}" for note in self.notes)]
        return "\n".join(lines)


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Plan:
    """The plan for `attention` with the same arguments. Raises as that would, but runs nothing and draws no seed."""
    call = inspect.signature(attention).bind(q, k, v, **options)
    call.apply_defaults()
    *arguments, _with_max_logit = operator_arguments(**call.arguments, dry_run=True)
    backend, names, reasons, notes, workspace_bytes = _operators.call(_operators.explain, *arguments)
    rejected = dict(zip(names, reasons, strict=True))
    return Plan(backend=backend, rejected=rejected, notes=notes, workspace_bytes=workspace_bytes)
