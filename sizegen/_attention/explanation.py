"""Says how a call would run."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sizegen._attention import arguments, backends, handover, panels, passes, skipping
from sizegen._attention.arguments import Request
from sizegen._attention.call import Call
from sizegen._attention.plan import LEAF
from sizegen._attention.prepared import Prepared, prepare
from sizegen._attention.unfused import BroadcastMask, UsersBias
from sizegen._bias import Term, summands
from sizegen._messages import printable


@dataclass(frozen=True)
class Explanation:
    """What `explain` returns. Print it for a summary."""

    backend: str  # "cpu", "triton" or "reference"; or "torch", for its own flash kernel
    fused: tuple[str, ...]  # the arguments, and the encodings of `bias`, that run inside the kernels
    unfused: tuple[str, ...]  # those that plain torch computes in blocks of rows, each with the reason
    visited: float  # the share of all L x S pairs that the forward pass computes, from 0 to 1

    def __str__(self) -> str:
        lines = [f"back end: {self.backend}", f"fused: {', '.join(self.fused) or 'nothing'}"]
        lines += [f"not fused: {part}" for part in self.unfused]
        return "\n".join(map(printable, [*lines, f"visited: {100 * self.visited:.3g}% of the pairs"]))


def explain(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Explanation:
    """Which back end `attention` would use with these arguments, what it would fuse, and what it would skip.

    It plans the call, as the first forward pass would, and computes no attention.

    Returns:
        An object to print. Its `backend` is a name, or `"torch"` for torch's own kernel. `fused` names what runs
        inside the kernels, `unfused` gives the rest with the reasons, and `visited` is the share of all pairs
        that the forward pass computes.
    """
    request, has_heads = arguments.normalised(Request(query, key, value, *args, **kwargs))
    rows, keys = request.query.shape[-2], request.key.shape[-2]
    if handover.suits(request):
        diagonal = min(rows, keys)
        pairs = (
            diagonal * (diagonal + 1) // 2 + (rows - diagonal) * keys if request.is_causal else rows * keys
        )
        return Explanation(
            "torch", () if request.attn_mask is None else ("attn_mask",), (), pairs / (rows * keys)
        )
    with torch.no_grad():
        prepared = prepare(request._replace(dropout_p=0.0), has_heads)  # which draws no random number
        visited = _visited_pairs(prepared) / max(rows * keys, 1)
    parts = _parts(prepared)
    fused = tuple(name for name, reason in parts if reason is None)
    unfused = tuple(f"{name}: {reason}" for name, reason in parts if reason is not None)
    return Explanation(prepared.backend, fused, unfused, visited)


def _parts(prepared: Prepared) -> list[tuple[str, str | None]]:
    """Each summand of the logits, and why it is not fused."""
    request, unfused = prepared.request, prepared.unfused
    parts: list[tuple[str, str | None]] = []
    for bias in [] if request.bias is None else summands(request.bias):
        reason = None
        if any(isinstance(own, UsersBias) and own.source is bias for own in unfused):
            reason = "it defines a block; as a score_mod it could be fused"
        elif any(isinstance(own, Term) and isinstance(bias, own.kind) for own in unfused):
            reason = "its operands are too wide for this back end"
        parts.append((type(bias).__name__, reason))
    if request.attn_mask is not None:
        broadcast = any(isinstance(own, BroadcastMask) for own in unfused)
        parts.append(("attn_mask", "the kernels would need it expanded" if broadcast else None))
    if prepared.functions is not None:
        parts += [(name, None) for name in prepared.functions.fused]
        parts += [(own.name, f"the kernels cannot do {own.reason}") for own in prepared.functions.replayed]
    if prepared.backend == "reference":
        return [(name, "the reference back end fuses nothing") for name, _ in parts]
    return parts


def _visited_pairs(prepared: Prepared) -> float:
    """Of an average batch and head. Plain torch computes all the pairs of each segment."""
    call = prepared.call
    if passes.is_empty(call):
        return 0
    if prepared.backend == "reference" or prepared.unfused:
        row_bounds, key_bounds = call.shape().bounds()
        return float(((row_bounds[1:] - row_bounds[:-1]) * (key_bounds[1:] - key_bounds[:-1])).sum())
    kernels, counts = backends.load(prepared.backend), []

    def count(block: Call, start: int, stop: int) -> None:
        counts.append(float(skipping.planned(kernels, block).plan("queries", LEAF, torch.int64).pairs()))

    panels.for_each_block(kernels, call, count, ("queries",))
    return sum(counts)
