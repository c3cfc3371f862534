"""Short texts that tell whether two processes hold the same tensors, bit for bit."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

_CHUNK = 2**18
_MIXER = 0x2545F4914F6CDD1D


def fingerprint(things: Iterable[object]) -> str:
    """Of tensors, and of anything whose `repr` shows its value."""
    described = [_described(thing) if isinstance(thing, Tensor) else thing for thing in things]
    return hashlib.sha256(repr(described).encode()).hexdigest()[:12]


def _described(tensor: Tensor) -> tuple[object, ...]:
    """The entries are summed where they lie, with a weight for each place. Sums of integers have no rounding."""
    stored = tensor.detach()
    if stored.layout is torch.strided:
        stored = stored[tuple(slice(None) if stride else slice(1) for stride in stored.stride())]
    else:
        stored = stored.to_sparse().coalesce().values()
    flat = stored.contiguous().as_strided((stored.numel(),), (1,))
    words = flat.view(torch.uint8 if flat.itemsize % 4 else torch.int32)
    weights = torch.arange(1, min(len(words), _CHUNK) + 1, device=words.device) * _MIXER
    weights = (weights ^ weights >> 29) * _MIXER | 1
    sums = torch.stack([(chunk * weights[: len(chunk)]).sum() for chunk in words.split(_CHUNK)])
    return tuple(tensor.shape), tensor.dtype, tensor.requires_grad, sums.tolist()
