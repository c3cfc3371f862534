"""Checks what bounds and masses hold, and normalises it. As torch ops, these let `torch.compile` trace past."""

import warnings

import torch
from torch import Tensor

from sizegen._modes import OP_TAGS

torch.library.define("sizegen::segments", "(Tensor ptr, SymInt tokens) -> Tensor", tags=OP_TAGS)
torch.library.define(
    "sizegen::key_segments",
    "(Tensor key_ptr, SymInt keys, Tensor row_segments, bool of_graph, bool causal) -> Tensor",
    tags=OP_TAGS,
)
torch.library.define(
    "sizegen::masses", "(Tensor weights, Tensor? segments) -> (Tensor, Tensor, Tensor, Tensor)", tags=OP_TAGS
)
segments = torch.ops.sizegen.segments.default
key_segments = torch.ops.sizegen.key_segments.default
masses = torch.ops.sizegen.masses.default


@torch.library.impl("sizegen::segments", "default")
def _segments(ptr: Tensor, tokens: int) -> Tensor:
    return _bounds("ptr", ptr, tokens)


def _bounds(name: str, ptr: Tensor, tokens: int) -> Tensor:
    """`ptr` as int64 on the CPU, where the work is planned."""
    segments = ptr.to("cpu", torch.int64, copy=True, memory_format=torch.contiguous_format)
    bounds = segments.numpy()
    if bounds[0] != 0 or bounds[-1] != tokens:
        raise ValueError(
            f"{name} must run from 0 to the {tokens} tokens, not from {bounds[0]} to {bounds[-1]}"
        )
    (falls,) = (bounds[1:] < bounds[:-1]).nonzero()
    if len(falls):
        raise ValueError(
            f"{name} must not decrease, but it does after {name}[{falls[0]}] = {bounds[falls[0]]}"
        )
    return segments


@torch.library.impl("sizegen::key_segments", "default")
def _key_segments(key_ptr: Tensor, keys: int, row_segments: Tensor, of_graph: bool, causal: bool) -> Tensor:
    segments = _bounds("key_ptr", key_ptr, keys)
    if of_graph and not torch.equal(segments, row_segments):
        raise ValueError("a graph's nodes are both the queries and the keys, so key_ptr must equal ptr")
    if causal and not torch.equal(segments[:-1], row_segments[:-1]):
        warnings.warn(
            "is_causal=True hides the keys j > i with i and j counted over all tokens, not from the starts of "
            "their segments, which key_ptr and ptr put in different places. For another rule, pass mask_mod",
            stacklevel=7,
        )
    return segments


@torch.library.register_fake("sizegen::key_segments")
@torch.library.register_fake("sizegen::segments")
def _segments_fake(ptr: Tensor, *_: object) -> Tensor:
    return torch.empty(ptr.shape, dtype=torch.int64, device="cpu")


@torch.library.impl("sizegen::masses", "default")
def _masses(weights: Tensor, segments: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The masses over the largest in their sequence or segment, their logarithms, their sums, and that largest.

    Only ratios matter to a softmax, and these neither overflow a sum nor vanish in float32.
    """
    if weights.numel() == 0:
        return _masses_like(weights, segments)
    if not ((weights >= 0) & (weights < torch.inf)).all():
        raise ValueError("weights must be finite and not negative")
    if segments is None:
        of_groups = weights.amax(-1)
        largest = of_groups[..., None]
    else:
        lengths = segments.diff().to(weights.device)
        of_groups = torch.segment_reduce(weights, "max", lengths=lengths, unsafe=True, initial=0)
        largest = of_groups.repeat_interleave(lengths, output_size=len(weights))
    ratios, real = weights / largest, weights > 0
    # A ratio may underflow. Its logarithm must stay true, and the mass positive, since 0 means padding.
    normal = ratios >= torch.finfo(ratios.dtype).tiny
    logarithms = (
        ratios.log().where(normal, weights.log() - largest.log()).where(real, -torch.inf).contiguous()
    )
    masses = ratios.clamp(min=torch.finfo(ratios.dtype).tiny).where(real, 0).contiguous()
    if segments is None:
        return masses, logarithms, masses.sum(-1), of_groups.contiguous()
    totals = torch.segment_reduce(masses.double(), "sum", lengths=lengths, unsafe=True)
    return masses, logarithms, totals.to(masses.dtype), of_groups


@torch.library.register_fake("sizegen::masses")
def _masses_like(weights: Tensor, segments: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    groups = weights.shape[:-1] if segments is None else (segments.shape[0] - 1,)
    zeros = weights.new_zeros
    return zeros(weights.shape), zeros(weights.shape), zeros(groups), zeros(groups)
