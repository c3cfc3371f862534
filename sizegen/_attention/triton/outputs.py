"""Launches the forward pass."""

import functools

import torch
from torch import Tensor

from sizegen._attention import plan
from sizegen._attention.call import Softmax
from sizegen._attention.triton.launch import Launch, run_fitted, state_views
from sizegen._attention.triton.packing import Job, as_factor
from sizegen.kernels import structs
from sizegen.kernels.forward import attend, merge_splits
from sizegen.kernels.structs import view


def forward(job: Job, state: Softmax | None, pooled: Tensor | None) -> None:
    size, padded_size = job.call.value.shape[3], job.variant.value_size
    padded_state = state
    if state is not None and size != padded_size:
        padded_state = state._replace(
            output=as_factor(state.output)
        )  # a plan may cover only some of the rows
    run_fitted(job, "forward", lambda launch: _run(launch, padded_state, pooled))
    if state is not None and padded_state is not None and size != padded_size:
        state.output.copy_(padded_state.output[..., :size])


def _run(launch: Launch, state: Softmax | None, pooled: Tensor | None) -> None:
    inputs, size = launch.job.inputs, launch.job.variant.value_size
    results = {
        "state": state and state_views(state),
        "pooled": None,
        "parts": _unused_parts(launch.plan.device),
    }
    if pooled is not None:
        tile_sums = pooled.new_empty(launch.batch, launch.heads, launch.tiles, size)
        results["pooled"] = view(tile_sums, aligned=True)
    if launch.splits > 1:
        statistics = launch.partials(2, launch.tokens).permute(2, 0, 1, 3)
        results["parts"] = state_views(Softmax(launch.partials(launch.tokens, size), statistics))
    launch.run(attend, inputs=inputs, **results)
    if launch.splits > 1:
        launch.run_by_tile(merge_splits, row_weight=inputs.row_weight, **results)

    if pooled is not None:
        if launch.job.call.segments is None:
            sums = tile_sums.sum(2)
        else:
            segments = torch.arange(len(pooled) + 1, device=pooled.device)
            offsets = torch.searchsorted(launch.plan[0, 0, :, plan.SEGMENT].contiguous(), segments)
            sums = torch.segment_reduce(tile_sums[0].transpose(0, 1), "sum", offsets=offsets, unsafe=True)
        pooled += sums if size == pooled.shape[2] else sums[..., : pooled.shape[2]]


@functools.cache
def _unused_parts(device: torch.device) -> structs.Softmax:
    """Of the same types as real ones, so that one compiled kernel serves split and whole loops."""
    empty = functools.partial(torch.empty, dtype=torch.float32, device=device)
    return state_views(Softmax(empty(1, 1, 2, 16), empty(2, 1, 1, 2)))
