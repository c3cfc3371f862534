"""Each kernel's tile sides, warps and pipeline depth: from `sizegen tune`, or else from a table."""

import functools
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from sizegen._attention.call import Call
from sizegen._attention.triton import store
from sizegen._attention.triton.chips import Chip
from sizegen.kernels import terms

# "both" is the key kernel when it takes the whole backward pass.
Pass = Literal["forward", "queries", "keys", "both"]
_SIDES = (16, 32, 64, 128)
_CHOICES = (_SIDES, _SIDES, (4, 8), (1, 2, 3, 4))  # for each field of a Tiling


class Tiling(NamedTuple):
    outer: int
    inner: int
    warps: int
    stages: int

    def is_possible(self) -> bool:
        allowed = zip(self, _CHOICES, strict=True)
        return (
            all(type(number) is int and number in own for number, own in allowed) and self.inner <= self.outer
        )

    def neighbours(self) -> list["Tiling"]:
        """Those that differ by one step in one number, or in the outer side and the warps together."""
        outer, inner, warps, stages = self
        steps = [Tiling(2 * outer, inner, 2 * warps, stages), Tiling(outer // 2, inner, warps // 2, stages)]
        for field, choices in zip(self._fields, _CHOICES, strict=True):
            place = choices.index(getattr(self, field))
            steps += [self._replace(**{field: choice}) for choice in choices[max(place - 1, 0) : place + 2]]
        return [tiling for tiling in steps if tiling != self and tiling.is_possible()]

    def smaller(self) -> "Tiling | None":
        """The next to try where this needs more shared memory than the chip has."""
        if self.stages > 1:
            return self._replace(stages=self.stages - 1)
        if self.outer > self.inner:
            return self._replace(outer=self.outer // 2)
        return self._replace(inner=self.inner // 2) if self.inner > _SIDES[0] else None


class Tilings(NamedTuple):
    forward: Tiling
    queries: Tiling
    keys: Tiling
    both: Tiling | None = None

    def longest_side(self) -> int:
        return max(max(own.outer, own.inner) for own in self if own is not None)

    def narrowed(self) -> "Tilings":
        return self._replace(forward=_SQUARE) if self.forward == _WIDE else self

    def within(self, side: int) -> "Tilings":
        return Tilings._make(
            own and own._replace(outer=min(own.outer, side), inner=min(own.inner, side)) for own in self
        )

    def fallbacks(self) -> list["Tilings"]:
        """For kernels that give wrong results. These have no pipeline, and are too small for Hopper's wgmma."""
        plain = [Tilings(*[Tiling(side, side, 4, 1)] * 3) for side in (32, 16) if side <= self.longest_side()]
        return [tilings for tilings in plain if tilings != self]


class Family(NamedTuple):
    """The calls that share their tilings."""

    dtype: torch.dtype
    precision: str
    size: int  # E and Ev, rounded up to powers of two
    value_size: int
    kinds: tuple[str, ...]
    pool: bool
    dropout: bool

    @classmethod
    def of(cls, call: Call, precision: str) -> "Family":
        sizes = padded(call.query.shape[3]), padded(call.value.shape[3])
        kinds = tuple([term.kind._name for term in call.terms])
        return cls(call.query.dtype, precision, *sizes, kinds, call.pool, call.seed is not None)


def padded(size: int) -> int:
    """Matrix units take sides that are powers of two, from 16."""
    return max(16, 1 << (size - 1).bit_length())


# By bytes of an element and the largest head size served. Where terms leave no room, `smaller` ones serve.
TILINGS = {
    (2, 64): Tilings(Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 3)),
    (2, 128): Tilings(Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2)),
    (2, 256): Tilings(Tiling(64, 32, 4, 2), Tiling(32, 32, 4, 1), Tiling(32, 32, 8, 1)),
    (4, 32): Tilings(Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2)),
    (4, 64): Tilings(Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 1), Tiling(32, 32, 4, 1)),
    (4, 128): Tilings(Tiling(32, 32, 4, 1), Tiling(32, 16, 4, 1), Tiling(32, 16, 4, 1)),
    (4, 256): Tilings(Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1)),
}

_SQUARE, _NARROW, _TALL = Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 3), Tiling(128, 64, 8, 2)
_WIDE = Tiling(64, 128, 4, 2)  # halves what a pair pays for the loop, but takes nearly every register

# On Hopper, for half precision, head sizes up to 64 and at most one term: by its kind, and by pooling.
# A single backward pass needs tall tiles, to keep its atomics few, and is listed where those do not spill.
HOPPER_TILINGS: dict[tuple[tuple[str, ...], bool], Tilings] = {
    ((), False): Tilings(_SQUARE, _SQUARE, _NARROW, _TALL),
    ((), True): Tilings(_SQUARE, _SQUARE, _SQUARE, _TALL),
    (("distance",), False): Tilings(_WIDE, _SQUARE, _NARROW),
    (("distance",), True): Tilings(_WIDE, _SQUARE, _NARROW, _TALL),
    (("radial",), False): Tilings(_WIDE, _NARROW, _NARROW),
    (("radial",), True): Tilings(_WIDE, _NARROW, _NARROW),
    (("offset",), False): Tilings(_SQUARE, _NARROW, _NARROW),
    (("offset",), True): Tilings(_SQUARE, _NARROW, _SQUARE),
    (("hops",), False): Tilings(_SQUARE, _SQUARE, _NARROW),
    (("hops",), True): Tilings(_SQUARE, _SQUARE, _NARROW),
}


def suits_wide_tiles(call: Call) -> bool:
    """Rows must be long and start at the first key. Training, or more to a point, would overflow the registers."""
    if call.trained or call.segments is not None or call.plans is not None or call.band is not None:
        return False
    return call.key.shape[2] >= 4 * _WIDE.inner and all(
        tensor.dtype == torch.float32 and tensor.shape[3] <= 3
        for term in call.terms
        for name, tensor in term.operands.items()
        if term.kind._roles[name].coordinates
    )


def remember(family: Family, chip: Chip, winners: Tilings) -> Path:
    tuned_or_listed.cache_clear()
    return store.write(chip, f"tilings of {family}", winners)


@functools.cache
def tuned_or_listed(family: Family, chip: Chip) -> Tilings:
    stored = store.read(chip, f"tilings of {family}")
    try:
        forward, queries, keys = (Tiling(*entry) for entry in stored[:3])
        tuned = Tilings(forward, queries, keys, None if stored[3] is None else Tiling(*stored[3]))
        if all(tiling.is_possible() for tiling in tuned if tiling is not None):
            return tuned
    except (TypeError, ValueError, LookupError):  # there is no entry, or a damaged one
        pass
    return listed(family, chip)


def listed(family: Family, chip: Chip) -> Tilings:
    width, size = family.dtype.itemsize, max(family.size, family.value_size)
    load = sum(getattr(terms.module_of(kind), "LOAD", 1) for kind in family.kinds) + family.dropout
    for_hopper = HOPPER_TILINGS.get((family.kinds, family.pool))
    if for_hopper and chip.capability == 90 and width == 2 and size <= 64 and load <= 1:
        return for_hopper
    row = next(row for (own_width, largest), row in TILINGS.items() if own_width == width and size <= largest)
    if load < 3:
        return row
    # Many terms at once overflow the registers, and the time to compile them grows faster still.
    inner = 32 if load < 5 else 16
    forward, queries, keys = (
        own._replace(inner=min(own.inner, inner), stages=min(own.stages, 2)) for own in row[:3]
    )
    return Tilings(forward, queries, keys)
