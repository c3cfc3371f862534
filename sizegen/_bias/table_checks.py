"""Checks of tables, and of the integers that index them. As torch ops, they let `torch.compile` trace past."""

import torch
from torch import Tensor

from sizegen._modes import OP_TAGS

torch.library.define(
    "sizegen::checked_types", "(Tensor types, SymInt count, str name) -> Tensor", tags=OP_TAGS
)
torch.library.define("sizegen::checked_knots", "(Tensor table) -> Tensor", tags=OP_TAGS)
checked_knots = torch.ops.sizegen.checked_knots.default
checked_types = torch.ops.sizegen.checked_types.default


def require_interpolation(interpolation: str) -> str:
    if interpolation not in ("linear", "cubic"):
        raise ValueError(f"interpolation must be 'linear' or 'cubic', not {interpolation!r}")
    return interpolation


def require_integers(name: str, value: Tensor) -> None:
    if value.is_floating_point() or value.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, not {value.dtype}")


@torch.library.impl("sizegen::checked_types", "default")
def _checked_types(types: Tensor, count: int, name: str) -> Tensor:
    """`types` as int32, once each is known to be below `count`."""
    types = types.long()
    lowest, highest = torch.stack(types.aminmax()).tolist() if types.numel() else (0, -1)
    if lowest < 0 or highest >= count:
        raise ValueError(
            f"{name} holds {lowest if lowest < 0 else highest}, but the table has {count} types, counted from 0"
        )
    return types.int().contiguous()


@torch.library.register_fake("sizegen::checked_types")
def _checked_types_shape(types: Tensor, count: int, name: str) -> Tensor:
    return types.new_empty(types.shape, dtype=torch.int32)


@torch.library.impl("sizegen::checked_knots", "default")
def _checked_knots(table: Tensor) -> Tensor:
    """A zero to add to the table, or a compiler would drop the check."""
    if not table.isfinite().all():
        raise ValueError("cubic interpolation needs finite knots; to hide far pairs, add rpe.Within")
    return table.new_zeros(())


@torch.library.register_fake("sizegen::checked_knots")
def _checked_knots_shape(table: Tensor) -> Tensor:
    return table.new_empty(())
