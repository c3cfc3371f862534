"""Launches the forward pass."""

import torch
from torch import Tensor

from sizegen._ops.call import Call, Rows
from sizegen._ops.triton.launch import Launch
from sizegen._ops.triton.packing import pack, view
from sizegen.kernels.forward import Parts, Results, attend, merge_splits


def forward(call: Call, rows: Rows | None, pooled: Tensor | None) -> None:
    packed = pack(call)
    launch = Launch("forward", call, packed, pooled is not None)
    work, value_size = launch.work, call.value.shape[3]
    results = Results(None, None, None, None)
    if rows is not None:
        results = Results(view(rows.output), view(rows.statistics[0]), view(rows.statistics[1]), None)
    if pooled is not None:
        tile_sums = pooled.new_empty(work.batch, work.heads, work.tiles, value_size)
        results = results._replace(pooled=view(tile_sums))

    if work.splits == 1:
        launch.run(attend, inputs=packed.inputs, results=results, parts=None)
    else:
        output, largest, total = (launch.partials(work.rows, columns) for columns in (value_size, 1, 1))
        parts = Parts(view(output), view(largest.fill_(-torch.inf)), view(total))
        launch.run(attend, inputs=packed.inputs, results=None, parts=parts)
        row_weight = packed.inputs.row_weight
        launch.run(
            merge_splits,
            split=False,
            row_weight=row_weight,
            results=results,
            parts=parts,
            splits=work.splits,
        )

    if pooled is not None and work.ragged is None:
        pooled += tile_sums.sum(2)
    elif pooled is not None:
        segments = torch.arange(len(pooled) + 1, device=pooled.device)
        offsets = torch.searchsorted(work.ragged[:, 3].contiguous(), segments)
        pooled += torch.segment_reduce(tile_sums[0].transpose(0, 1), "sum", offsets=offsets, unsafe=True)
