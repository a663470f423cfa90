"""Communication that runs while attention does.

Every transfer is an all-to-all, even that from one rank to another: NCCL makes a send and a receive of it, and gloo
takes GPU tensors there, which its send does not.
"""

from types import TracebackType
from typing import Self

import torch.distributed as dist
from torch import Tensor


def check_group(group: object) -> None:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"clearhead: group is {group!r}, of type {type(group).__name__}. Pass a process group that this rank "
            "belongs to, such as mesh.get_group('cp') or torch.distributed.group.WORLD."
        )


class Transfer:
    def __init__(self, work: dist.Work, sent: Tensor, received: Tensor) -> None:
        self._in_flight: tuple[dist.Work, Tensor, Tensor] | None = (work, sent, received)

    def wait(self) -> Tensor:
        """Hands over what arrived, once. With NCCL the current stream waits, and the host does not."""
        assert self._in_flight is not None
        (work, _, received), self._in_flight = self._in_flight, None
        work.wait()
        return received

    @property
    def in_flight(self) -> bool:
        return self._in_flight is not None


class Link:
    """Starts transfers in a group. The `with` block ends them all, so a refused call leaves the group usable."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.ranks = group, group.rank(), group.size()
        self._transfers: list[Transfer] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        # All ranks refuse an argument alike. Any other failure may be this rank's alone, and waiting could hide it.
        transfers, self._transfers = self._transfers, []
        if kind is None or issubclass(kind, ValueError):
            for transfer in transfers:
                if transfer.in_flight:
                    transfer.wait()

    def _start(
        self, sent: Tensor, received: Tensor, receiving: list[int] | None, sending: list[int] | None
    ) -> Transfer:
        work = dist.all_to_all_single(received, sent, receiving, sending, self.group, async_op=True)
        assert work is not None
        self._transfers.append(Transfer(work, sent, received))
        return self._transfers[-1]

    def exchange(self, sent: Tensor) -> Transfer:
        """Sends sent[r] to rank r, and receives rank r's part in the same place."""
        return self._start(sent, sent.new_empty(sent.shape), None, None)

    def shift(self, sent: Tensor, received: Tensor, distance: int) -> Transfer:
        """Sends a tensor to the rank `distance` further round, and receives one from as far back."""
        received_counts, sent_counts = [0] * self.ranks, [0] * self.ranks
        received_counts[(self.rank - distance) % self.ranks] = received.shape[0]
        sent_counts[(self.rank + distance) % self.ranks] = sent.shape[0]
        return self._start(sent, received, received_counts, sent_counts)

    def largest(self, values: Tensor) -> Tensor:
        dist.all_reduce(values, dist.ReduceOp.MAX, self.group)
        return values
