"""The mean or the sum over queries. The kernels add up the rows, unless a caller needs each row too."""

import torch
from torch import Tensor

from sizegen._attention.masses import Masses


def of_rows(rows: Tensor, pool: str, masses: Masses | None, ptr: Tensor | None) -> Tensor:
    """In plain torch: `(..., H, Ev)`, or `(G, H, Ev)` with `ptr`, from `(..., H, L, Ev)`."""
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    if masses is not None:
        weight = masses.relative
        if masses.ones is not None:
            weight = weight * masses.ones
            masses = masses._replace(total=_sums(weight, ptr))
        rows = rows * weight[..., None, :, None]
    sums = _sums(rows.mT, ptr)
    return of_sum(sums if ptr is None else sums.movedim(-1, 0), pool, masses, ptr, rows.shape[-2])


def of_sum(weighted_sum: Tensor, pool: str, masses: Masses | None, ptr: Tensor | None, rows: int) -> Tensor:
    """From the sum of the rows, each times its relative mass."""
    if pool == "sum":
        return weighted_sum if masses is None else weighted_sum * masses.largest[..., None, None]
    if masses is not None:
        total = masses.total
    elif ptr is not None:
        total = ptr.diff()
    else:
        return weighted_sum / max(rows, 1)
    return weighted_sum / total.where(total > 0, 1).to(weighted_sum.dtype)[..., None, None]


def _sums(values: Tensor, ptr: Tensor | None) -> Tensor:
    """Along the last axis, which stays if there are segments."""
    if ptr is None:
        return values.sum(-1)
    segment = torch.repeat_interleave(ptr.diff(), output_size=values.shape[-1])
    wide = values if values.is_mps else values.double()  # index_add sums one by one
    sums = wide.new_zeros(ptr.shape[0] - 1, *values.shape[:-1]).index_add(0, segment, wide.movedim(-1, 0))
    return sums.movedim(0, -1).to(values.dtype)
