"""Runs plain torch code on a block of rows at a time, so that no L x S array is kept."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)
_BLOCKS_PER_TRIM = 4  # pages that are given back must be faulted in again
_blocks_run = itertools.count()


def max_pairs(device: torch.device) -> int:
    """How many logits a block holds. Each has several temporaries, so this is modest."""
    return 2**22 if device.type == "cpu" else 2**26


def run(function: Callable[..., Tensor], *arguments: object, reads: Sequence[Tensor]) -> Tensor:
    """The block's intermediates are dropped, and made again in the backward pass.

    That is an error, and not a wrong gradient, if one of `reads` has changed in place since.
    """
    if not torch.compiler.is_compiling():
        function = functools.partial(
            _guarded, function, [(x, x._version) for x in reads if not x.is_inference()]
        )
    if torch.is_grad_enabled():
        return checkpoint(function, *arguments, use_reentrant=False)
    return function(*arguments)


def _guarded(
    function: Callable[..., Tensor], versions: list[tuple[Tensor, int]], *arguments: object
) -> Tensor:
    for tensor, version in versions:
        if tensor._version != version:
            raise RuntimeError(
                f"a tensor of shape {tuple(tensor.shape)} that attention needs for its backward pass "
                "has been modified by an inplace operation"
            )
    # glibc leaves a hole in its heap for each block's temporaries; kept, they would add up to L x S.
    if _MALLOC_TRIM is not None and next(_blocks_run) % _BLOCKS_PER_TRIM == 0:
        _MALLOC_TRIM(0)
    return function(*arguments)
