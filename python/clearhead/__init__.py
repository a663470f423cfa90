"""Exact fused attention, forward and backward, for PyTorch."""

from clearhead._attention import attention
from clearhead._explain import Plan, explain

__all__ = ["Plan", "attention", "explain"]
__version__ = "0.1.0"
