"""Divides a job among programs, and launches a kernel on them."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
import triton
from torch import Tensor

from sizegen._attention import blocks, plan
from sizegen._attention.call import KernelFailure, Softmax
from sizegen._attention.triton.packing import Job
from sizegen._attention.triton.tilings import Pass, Tiling
from sizegen.kernels import structs
from sizegen.kernels.structs import Lists, Variant, Work, coded, view

_PROGRAMS_PER_MULTIPROCESSOR = 4  # fewer leave the chip partly idle, so their inner loops are split
_TILES_PER_SPLIT = 4  # a shorter loop does not repay its partial results
_fitting: dict[Hashable, Tiling] = {}  # what takes the place of a tiling that is too large for its chip


class Launch:
    """The programs of one pass over a call."""

    def __init__(self, job: Job, side: plan.Side, tiling: Tiling, splits: int | None) -> None:
        call = job.call
        self.job, self.tiling = job, tiling
        self.batch, self.heads, rows, _ = call.query.shape
        self.tokens = call.key.shape[2] if side == "keys" else rows
        own = call.plan(side, tiling.outer, torch.int32, job.packing.whole or job.packing.in_runs)
        self.plan, self.tiles = own.tiles, own.tiles.shape[2]
        if splits is None and call.plans is None:
            splits = (
                _PROGRAMS_PER_MULTIPROCESSOR
                * job.chip.multiprocessors
                // (self.batch * self.heads * self.tiles)
            )
            if splits > 1:
                longest = blocks.width(call, 0, rows)
                if call.band is not None:
                    longest = min(longest, call.band[1] - call.band[0] + tiling.outer)
                splits = min(
                    splits,
                    (min(rows, longest) if side == "keys" else longest) // (_TILES_PER_SPLIT * tiling.inner),
                )
        self.splits = max(1, splits or 1)
        self.work = Work(
            self.plan,
            None if call.plans is None else _lists(own),
            coded(self.tiles),
            coded(self.batch),
            coded(self.heads),
            coded(call.first_row),
            coded(self.splits),
        )

    def run(self, kernel: Any, **arguments: Any) -> None:
        outer, inner, warps, stages = self.tiling
        variant = self.job.variant._replace(outer=outer, inner=inner, stages=stages, warps=warps)
        self._start(kernel, self.splits, variant, arguments)

    def run_by_tile(self, kernel: Any, **arguments: Any) -> None:
        """For a kernel with no inner loop and no terms, of which few variants are then compiled."""
        own = self.job.variant
        variant = Variant(0, own.value_size, self.tiling.outer, 1, own.pool, own.unit, ordered=own.ordered)
        self._start(kernel, 1, variant, arguments)

    def partials(self, *shape: int) -> Tensor:
        """Zeros for each program's results: `(splits * B, H, *shape)`."""
        return self.plan.new_zeros((self.splits * self.batch, self.heads, *shape), dtype=torch.float32)

    def _start(self, kernel: Any, splits: int, variant: Variant, arguments: dict[str, Any]) -> None:
        programs = splits * self.batch * self.tiles * self.heads  # one axis: the others end at 65,535
        kernel.run(
            grid=(programs,),
            warmup=False,
            work=self.work,
            V=variant,
            num_warps=variant.warps,
            num_stages=variant.stages,
            enable_fp_fusion=True,
            **arguments,
        )


def _lists(own: plan.Plan) -> Lists:
    lists = [
        own.tiles if tensor is None else tensor for tensor in (own.outer_order, own.inner_order, own.visits)
    ]
    axes = [(own.tiles, 0), (own.tiles, 1), (lists[0], 0), (lists[1], 0)]
    strides = [tensor.stride(axis) if tensor.shape[axis] > 1 else 0 for tensor, axis in axes]
    return Lists._make([*lists, *map(coded, [own.width.bit_length() - 1, *strides])])


def run_fitted(job: Job, which: Pass, run: Callable[[Launch], None]) -> None:
    """Calls `run` with ever smaller tilings until its kernel fits the chip. One that does not has written nothing."""
    wished = getattr(job.tilings, which)
    key = (job.identity, which, wished)
    tiling: Tiling | None = _fitting.get(key, wished)
    while tiling is not None:
        try:
            return run(Launch(job, "keys" if which in ("keys", "both") else "queries", tiling, job.splits))
        except triton.OutOfResources as error:
            lack, tiling = error, tiling.smaller()
            if tiling is not None:
                _fitting[key] = tiling
    raise KernelFailure(f"even the smallest tiles of this call do not fit {job.chip.name} ({lack})")


def state_views(state: Softmax) -> structs.Softmax:
    return structs.Softmax(view(state.output, aligned=True), view(state.statistics.permute(1, 2, 3, 0)))
