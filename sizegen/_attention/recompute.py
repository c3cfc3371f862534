"""Drops a block's intermediates, and makes them again in the backward pass."""

import contextlib
import copy
import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sizegen._attention import blocks, replay
from sizegen._attention.call import Call
from sizegen._attention.unfused import Unfused
from sizegen._modes import is_observed, without_autocast

Witness = Callable[[list[Tensor]], None]

_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)
_BLOCKS_PER_TRIM = 4  # pages that are given back must be faulted in again
_LARGEST_BIAS = 64  # that a fingerprint tells apart from larger ones
_SAME_WITHIN = 1e-3  # sums by atomics, in a user's code on a GPU, vary far less
_FEW_KEYS = 128  # the graph of a gradient may hold rows this short, whose many segments are slow to watch
_blocks_run = itertools.count()


def run(
    function: Callable[..., Tensor],
    call: Call,
    unfused: Sequence[Unfused],
    start: int,
    stop: int,
    *,
    reads: Sequence[Tensor],
    sources: Sequence[object],
) -> Tensor:
    """`function(call, unfused, start, stop, witness)`. It shows the witness, if any, what it got from `sources`.

    The second time, those objects have their first attributes back. It is an error, and not a wrong gradient, if
    they give other values even so, or if one of `reads` has changed in place.
    """
    if torch.compiler.is_compiling():
        return checkpoint(functools.partial(function, call, unfused), start, stop, None, use_reentrant=False)
    if not torch.is_grad_enabled():
        _trim_heap()
        return function(call, unfused, start, stop, None)
    versions = [(tensor, tensor._version) for tensor in reads if not tensor.is_inference()]
    attributes = [_attributes(source) for source in sources]
    first_prints: list[Tensor] = []
    runs = itertools.count()

    def witness(panels: list[Tensor]) -> None:
        # Observed tensors, such as fake ones, may hold no values.
        prints = [] if is_observed(panels) else [_fingerprint(panel) for panel in panels]
        if not first_prints:
            first_prints.extend(prints)
        elif any(
            (x - y).abs().max() > _SAME_WITHIN * y.abs().max()
            for x, y in zip(prints, first_prints, strict=False)
        ):
            raise RuntimeError(
                "a bias gave other values in the backward pass than in the forward pass. Its block must be "
                "deterministic, and what it reads must not change in between"
            )

    def guarded(call: Call, unfused: Sequence[Unfused]) -> Tensor:
        for tensor, version in versions:
            if tensor._version != version:
                raise RuntimeError(
                    f"a tensor of shape {tuple(tensor.shape)} that attention needs for its backward pass "
                    "has been modified by an inplace operation"
                )
        _trim_heap()
        with _holding(sources, attributes) if next(runs) else contextlib.nullcontext():
            return function(call, unfused, start, stop, witness if sources else None)

    def checkpointed(call: Call, unfused: Sequence[Unfused]) -> Tensor:
        # Checkpointing learns from the tensors that it is given which device's random state to replay.
        return checkpoint(lambda _: guarded(call, unfused), reads[0], use_reentrant=False)

    if blocks.width(call, start, stop) <= _FEW_KEYS:
        return checkpointed(call, unfused)
    return replay.run(checkpointed, guarded, call, unfused)


def _trim_heap() -> None:
    """glibc leaves a hole in its heap for each block's temporaries; kept, they would add up to L x S."""
    if _MALLOC_TRIM is not None and next(_blocks_run) % _BLOCKS_PER_TRIM == 0:
        _MALLOC_TRIM(0)


def _attributes(source: object) -> dict[str, Any]:
    """A module keeps its parameters and buffers one level down."""
    return {
        name: copy.copy(x) if name in ("_parameters", "_buffers", "_modules") else x
        for name, x in vars(source).items()
    }


@contextlib.contextmanager
def _holding(sources: Sequence[object], attributes: list[dict[str, Any]]) -> Iterator[None]:
    present = [vars(source) for source in sources]
    for source, own in zip(sources, attributes, strict=True):
        object.__setattr__(source, "__dict__", dict(own))
    try:
        yield
    finally:
        for source, own in zip(sources, present, strict=True):
            object.__setattr__(source, "__dict__", own)


def _fingerprint(block: Tensor) -> Tensor:
    """One number a row, to which every entry contributes with a weight of its own."""
    weights = torch.arange(1, block.shape[-1] + 1, dtype=block.dtype, device=block.device).sin()
    with without_autocast(block.device):
        return block.detach().clamp(-_LARGEST_BIAS, _LARGEST_BIAS) @ weights
