"""Divides a call among programs, and launches a kernel on them."""

import contextlib
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from sizegen._graph.block import cut_into_tiles
from sizegen._ops.call import Call
from sizegen._ops.triton import tilings
from sizegen._ops.triton.packing import Packed
from sizegen.kernels.structs import Variant, Work

_PRECISION = "tf32x3"  # three TF32 products keep nearly all of float32's digits
_PROGRAMS_PER_MULTIPROCESSOR = 4  # fewer leave the chip partly idle, so their inner loops are split
_TILES_PER_SPLIT = 4  # a shorter loop does not repay its partial results


class Launch:
    """The tiling and the programs for one of the three passes over a call."""

    def __init__(self, kernel: tilings.Pass, call: Call, packed: Packed, pool: bool) -> None:
        batch, heads, rows, size = call.query.shape
        keys, of_keys = call.key.shape[2], kernel in ("keys", "both")
        self.device = call.query.device
        self.tiling = tiling = tilings.tiling(kernel, call, pool)
        row_side, key_side = (tiling.inner, tiling.outer) if of_keys else (tiling.outer, tiling.inner)
        self.variant = Variant(
            kinds=packed.kinds,
            sizes=packed.sizes,
            size=size,
            value_size=call.value.shape[3],
            outer=tiling.outer,
            inner=tiling.inner,
            stages=tiling.stages,
            precision=_PRECISION,
            causal=call.causal,
            pool=pool,
            whole_rows=call.segments is None and rows % row_side == 0,
            whole_keys=call.segments is None and keys % key_side == 0,
            unit=packed.unit,
        )

        outer, inner = (keys, rows) if of_keys else (rows, keys)
        ragged, tiles = None, -(-outer // tiling.outer)
        if call.segments is not None:
            entries = _ragged_tiles(call, call.segments.numpy(), tiling.outer, of_keys)
            ragged, tiles = torch.from_numpy(entries).to(self.device), len(entries)
            inner = min(inner, int((entries[:, 2] - entries[:, 1]).max()))
        wanted = _PROGRAMS_PER_MULTIPROCESSOR * tilings.chip(self.device).multiprocessors
        splits = max(1, min(wanted // (batch * heads * tiles), inner // (_TILES_PER_SPLIT * tiling.inner)))
        self.work = Work(batch, heads, rows, keys, call.first_row, tiles, splits, ragged)
        self.outer_tokens = outer

    def run(self, kernel: Any, *, split: bool = True, **arguments: Any) -> None:
        """Each mask or panel adds to the pipeline's shared memory, so its depth yields until the kernel fits."""
        work = self.work if split else self.work._replace(splits=1)
        programs = work.splits * work.batch * work.tiles * work.heads  # one axis: the others end at 65,535
        arguments |= {"work": work, "num_warps": self.tiling.warps}
        for stages in range(self.tiling.stages, 0, -1):
            try:
                variant = self.variant._replace(stages=stages)
                return start(kernel, self.device, programs, V=variant, num_stages=stages, **arguments)
            except triton.OutOfResources:
                if stages == 1:
                    raise

    def partials(self, tokens: int, *columns: int) -> Tensor:
        """Zeros for each program's results: `(splits * B, H, tokens, *columns)`."""
        shape = (self.work.splits * self.work.batch, self.work.heads, tokens, *columns)
        return torch.zeros(shape, dtype=torch.float32, device=self.device)


def start(kernel: Any, device: torch.device, programs: int, **arguments: Any) -> None:
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        kernel[(programs,)](**arguments)


def _ragged_tiles(call: Call, bounds: np.ndarray, side: int, of_keys: bool) -> np.ndarray:
    """`Work.ragged`: tiles that each lie in one of the segments which the block's rows touch."""
    row_bounds = np.clip(bounds - call.first_row, 0, call.query.shape[2])
    own = bounds if of_keys else row_bounds
    segment, within = cut_into_tiles(np.where(np.diff(row_bounds) > 0, np.diff(own), 0), side)
    return np.stack([own[segment] + side * within, bounds[segment], bounds[segment + 1], segment], 1).astype(
        np.int32
    )
