"""Loads the compiled operators, and gives their errors their types."""

from pathlib import Path
from typing import Any, NoReturn

import torch

_BINARY = Path(__file__).parents[1] / "libclearhead_torch.so"
if not _BINARY.exists():
    raise ImportError(f"clearhead: {_BINARY} is missing. Run `pip install .`, or put a build's python/ on PYTHONPATH.")
torch.ops.load_library(str(_BINARY))

library = torch.library.Library("clearhead", "FRAGMENT")


def node_binary() -> Path:
    """The autograd node's library for this very PyTorch, which may be missing. AutogradNode.cmake gives the name."""
    return _BINARY.with_name(f"libclearhead_autograd-{torch.__version__}-{torch.version.git_version[:8]}.so")


def typed_error(message: str) -> Exception | None:
    """Gives errors their types back, which do not survive the way from C++ in every PyTorch."""
    if message.startswith("clearhead: "):
        return ValueError(message)
    if message.startswith(("CUDA out of memory", "CPU out of memory")):
        return torch.OutOfMemoryError(message)
    if message.startswith("UserWarning: clearhead: "):
        return UserWarning(message.removeprefix("UserWarning: "))
    return None


def raise_with_type(error: Exception) -> NoReturn:
    if typed := typed_error(str(error)):
        raise typed from None
    raise error


def call(operator: Any, *arguments: Any) -> Any:
    try:
        return operator(*arguments)
    except RuntimeError as error:
        raise_with_type(error)


def switch(variable: str, default: bool) -> bool:
    """An on/off environment variable, read anew. Raises ValueError for any other word. Not for compiled code."""
    is_on: bool = call(torch.ops.clearhead._switch.default, variable, default)
    return is_on
