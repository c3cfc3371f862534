"""Messages between the ranks of a group, such that one rank's failure becomes every rank's error.

A rank that fails stops computing, but goes on sending and receiving, so that none waits for it. At the next
`meet`, all raise. Each rank there talks to each other one directly, and so notices one that has died.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Messages = Sequence[tuple[int, Tensor]]  # each with the other rank
_LONGEST_ERROR = 300


class Ranks:
    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        if not dist.is_available() or not dist.is_initialized():
            raise RuntimeError(
                "sizegen.distributed.attention needs a process group: start the program with torchrun, "
                "and call torch.distributed.init_process_group first"
            )
        self.group, self.device = group or dist.group.WORLD, device
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not a member of group")
        if device.type != "cpu" and dist.get_backend(group) == "gloo":
            raise ValueError(f"Gloo cannot send tensors that are on {device}; use NCCL for GPUs")
        self.failure: Exception | None = None

    @contextlib.contextmanager
    def until_next_meeting(self) -> Iterator[None]:
        """Holds back an error in the block."""
        try:
            yield
        except Exception as error:
            self.failure = self.failure or error

    def start(self, sends: Messages, receives: Messages) -> "Transfers":
        operations = [
            dist.P2POp(direction, tensor, group=self.group, group_peer=peer)
            for direction, messages in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in messages
        ]
        # NCCL deadlocks unless they start together. Gloo gives up on the rest of a batch if one peer is gone.
        batches = [operations] if self.device.type != "cpu" else [[operation] for operation in operations]
        transfers = Transfers(self)
        for batch in filter(None, batches):
            with self.talking_to(batch):
                transfers.pending += [(work, batch) for work in dist.batch_isend_irecv(batch)]
        return transfers

    @contextlib.contextmanager
    def talking_to(self, batch: list[dist.P2POp]) -> Iterator[None]:
        with self.until_next_meeting():
            try:
                yield
            except RuntimeError as error:
                peers = " or ".join(map(str, sorted({operation.group_peer for operation in batch})))
                raise RuntimeError(f"rank {self.rank} has lost contact with rank {peers}: {error}") from error

    def meet(self, stage: str, alike: dict[str, Any] | None = None, own: Any = None) -> list[Any]:
        """Returns each rank's `own`, unless one has failed, or they differ in `stage` or in an entry of `alike`."""
        note = {"stage": stage, "failure": None, "alike": alike or {}, "own": own}
        if self.failure is not None:
            note = {"failure": f"{type(self.failure).__name__}: {self.failure}"[:_LONGEST_ERROR]}
        notes = self._gathered(note)
        for rank, other in enumerate(notes):
            if other["failure"] is not None:
                raise RuntimeError(
                    f"sizegen.distributed.attention failed on rank {rank}, with {other['failure']}"
                )
        first = notes[0]
        for rank, other in enumerate(notes):
            if other["stage"] != first["stage"]:
                raise RuntimeError(
                    f"rank 0 is in {first['stage']}, but rank {rank} is in {other['stage']}. Every rank must "
                    "make the same calls, and run their backward passes, in the same order"
                )
            for name, expected in first["alike"].items():
                if (found := other["alike"].get(name)) != expected:
                    raise ValueError(
                        f"{name} must be the same on every rank, but is {expected} on rank 0 and {found} on rank {rank}"
                    )
        return [other["own"] for other in notes]

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """In place, after a meeting."""
        for work in [dist.all_reduce(tensor, group=self.group, async_op=True) for tensor in tensors]:
            work.wait()

    def _gathered(self, note: dict[str, Any]) -> list[Any]:
        """Every note has one length, so that ranks at different stages can still read each other's."""
        length = 2048 + 32 * self.size
        text = json.dumps(note, ensure_ascii=False).encode(errors="replace").ljust(length)
        notes = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(self.device).repeat(self.size, 1)
        others = [rank for rank in range(self.size) if rank != self.rank]
        self.start(
            [(rank, notes[self.rank]) for rank in others], [(rank, notes[rank]) for rank in others]
        ).wait()
        if self.failure is not None:
            failure, self.failure = self.failure, None
            raise failure
        return [json.loads(row.tobytes()) for row in notes.cpu().numpy()]


class Transfers:
    """Messages on their way. It keeps their tensors alive."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.pending: list[tuple[dist.Work, list[dist.P2POp]]] = []

    def wait(self) -> None:
        while self.pending:
            work, batch = self.pending.pop(0)
            with self.ranks.talking_to(batch):
                work.wait()
