"""Fits integer coordinates into 32 bits. As a torch op, it lets `torch.compile` trace past."""

import torch
from torch import Tensor

from sizegen._modes import OP_TAGS

_LARGEST = 2**29  # a difference, plus a place in the table, then fits an int32

torch.library.define(
    "sizegen::grid_coords",
    "(Tensor coords, Tensor key_coords, SymInt reach) -> (Tensor, Tensor)",
    tags=OP_TAGS,
)
grid_coords = torch.ops.sizegen.grid_coords.default


@torch.library.impl("sizegen::grid_coords", "default")
def _grid_coords(coords: Tensor, key_coords: Tensor, reach: int) -> tuple[Tensor, Tensor]:
    """int32 coordinates whose differences are those of the given ones, once both are clamped to `reach`."""
    sides = coords, key_coords
    both = torch.cat([side.long().reshape(-1, side.shape[-1]) for side in sides])
    if not _are_small(both):
        ranked, order = both.sort(0)
        gaps = ranked.diff(dim=0, prepend=ranked[:1])
        gaps = gaps.where((gaps >= 0) & (gaps <= reach), reach + 1)  # a negative one has overflowed
        both = both.scatter(0, order, gaps.cumsum(0))
        if not _are_small(both):
            raise ValueError(
                f"coords span more than {_LARGEST:,} steps, even with each gap cut to the table's reach; "
                "use a coarser grid"
            )
    parts = both.split([side.numel() // side.shape[-1] for side in sides])
    return parts[0].int().view(coords.shape), parts[1].int().view(key_coords.shape)


@torch.library.register_fake("sizegen::grid_coords")
def _grid_coords_shapes(coords: Tensor, key_coords: Tensor, reach: int) -> tuple[Tensor, ...]:
    return tuple(side.new_empty(side.shape, dtype=torch.int32) for side in (coords, key_coords))


def _are_small(coords: Tensor) -> bool:
    return bool(((coords >= -_LARGEST) & (coords <= _LARGEST)).all())
