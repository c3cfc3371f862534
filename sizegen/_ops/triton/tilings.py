"""The tile table: each kernel's tile sides, warps and pipeline depth."""

import functools
from typing import Literal, NamedTuple

import torch

from sizegen._ops.call import Call, Kind

# "both" is the key kernel when it takes the whole backward pass.
Pass = Literal["forward", "queries", "keys", "both"]


class Tiling(NamedTuple):
    outer: int
    inner: int
    warps: int
    stages: int


class Row(NamedTuple):
    forward: Tiling
    queries: Tiling
    keys: Tiling
    both: Tiling | None = None


class Chip(NamedTuple):
    capability: int
    multiprocessors: int


@functools.cache
def chip(device: torch.device) -> Chip:
    if device.type != "cuda":
        return Chip(90, 2)  # the interpreter: small enough that its tests meet both split and whole loops
    properties = torch.cuda.get_device_properties(device)
    return Chip(10 * properties.major + properties.minor, properties.multi_processor_count)


# By bytes of an element and the largest head size served. These fit every chip from sm_80 on.
TILINGS = {
    (2, 64): Row(Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 3)),
    (2, 128): Row(Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2)),
    (2, 256): Row(Tiling(64, 32, 4, 2), Tiling(32, 32, 4, 1), Tiling(32, 32, 8, 1)),
    (4, 32): Row(Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2)),
    (4, 64): Row(Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 1), Tiling(32, 32, 4, 1)),
    (4, 128): Row(Tiling(32, 32, 4, 1), Tiling(32, 16, 4, 1), Tiling(32, 16, 4, 1)),
    (4, 256): Row(Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1)),
}

_SQUARE, _NARROW, _TALL = Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 3), Tiling(128, 64, 8, 2)

# On Hopper, for half precision, head sizes up to 64 and at most one term: by its kind, and by pooling.
# A single backward pass needs tall tiles, to keep its atomics few, and is listed where those do not spill.
HOPPER_TILINGS: dict[tuple[Kind | None, bool], Row] = {
    (None, False): Row(_SQUARE, _SQUARE, _NARROW, _TALL),
    (None, True): Row(_SQUARE, _SQUARE, _SQUARE, _TALL),
    (Kind.DISTANCE, False): Row(_SQUARE, _SQUARE, _NARROW),
    (Kind.DISTANCE, True): Row(_SQUARE, _SQUARE, _NARROW, _TALL),
    (Kind.OFFSET, False): Row(_SQUARE, _NARROW, _NARROW),
    (Kind.OFFSET, True): Row(_SQUARE, _NARROW, _SQUARE),
    (Kind.HOPS, False): Row(_SQUARE, _SQUARE, _NARROW),
    (Kind.HOPS, True): Row(_SQUARE, _SQUARE, _NARROW),
}


def tiling(kernel: Pass, call: Call, pool: bool) -> Tiling:
    return getattr(_row(call, pool), kernel)


def has_single_pass(call: Call, pool: bool) -> bool:
    return _row(call, pool).both is not None


def _row(call: Call, pool: bool) -> Row:
    width, size = call.query.itemsize, max(call.query.shape[3], call.value.shape[3])
    load = sum(2 if term.kind == Kind.LOW_RANK else 1 for term in call.terms) + (call.seed is not None)
    hopper_row = HOPPER_TILINGS.get((call.terms[0].kind if call.terms else None, pool))
    if hopper_row and chip(call.query.device).capability == 90 and width == 2 and size <= 64 and load <= 1:
        return hopper_row
    row = next(row for (own_width, largest), row in TILINGS.items() if own_width == width and size <= largest)
    if load < 3:
        return row
    # Many terms at once overflow the registers, and the time to compile them grows faster still.
    inner = 32 if load < 5 else 16
    forward, queries, keys = (
        own._replace(inner=min(own.inner, inner), stages=min(own.stages, 2)) for own in row[:3]
    )
    return Row(forward, queries, keys)
