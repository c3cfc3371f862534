"""Whole results for `Graph`'s methods, put together from blocks of rows."""

import math
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from sizegen._graph import cpu
from sizegen._graph.adjacency import Adjacency
from sizegen._graph.block import Block, SparseRows
from sizegen._graph.checks import check_fits, memory_of
from sizegen._graph.devices import kernels_for

_BLOCK_ENTRIES = 1 << 26
_BYTES_AN_ENTRY = 8
_ASK_FOR_BLOCKS = (
    "Ask for row blocks, as in {}=torch.arange(start, stop); sizegen.attention does that by itself"
)
_FULL_ROWS_OF_EVIDENCE = 32  # a sample with this many times n entries does not owe them to a few hubs
_FIRST_SAMPLE = 16
# A GPU makes every row dense, at a cost of n. Many rows that are nearly empty are better listed by the host.
_FEWEST_HOST_ROWS = 1 << 14
_HOST_EFFORT = 1 / 256


def shortest_paths(adjacency: Adjacency, sources: Tensor, dtype: torch.dtype) -> Tensor:
    shape = (len(sources), adjacency.num_nodes)
    what = f"{shape[0]:,} x {shape[1]:,} distances in {dtype}"
    check_fits(
        shape[0] * shape[1] * dtype.itemsize, adjacency.device, what, _ASK_FOR_BLOCKS.format("sources")
    )
    kernels = kernels_for(adjacency.device)
    if dtype == torch.int32 and len(sources):
        return kernels.distances(_block(adjacency, sources))
    result = sources.new_empty(shape, dtype=dtype)
    done = 0
    for block in _blocks(adjacency, sources):
        distances = kernels.distances(block)
        lowest, highest = torch.stack(distances.aminmax()).tolist()
        if highest > torch.iinfo(dtype).max:
            raise ValueError(f"a distance of {highest} does not fit in {dtype}; ask for a wider dtype")
        if lowest < torch.iinfo(dtype).min:
            raise ValueError(f"the -1 of an unreachable node does not fit in {dtype}; ask for a signed dtype")
        result[done : done + len(distances)] = distances
        done += len(distances)
    return result


def walk_power(adjacency: Adjacency, rows: Tensor, k: int) -> Tensor:
    shape = (len(rows), adjacency.num_nodes)
    _check_entries(_estimated_entries(adjacency, rows, k), rows, k)
    starts, columns, values = _walks(adjacency, rows, k)
    index = torch.int32 if len(values) < 2**31 else torch.int64
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        return torch.sparse_csr_tensor(
            starts.to(index),
            columns.to(index),
            values,
            shape,
            device=values.device,
            check_invariants=False,
        )


def _check_entries(entries: float, rows: Tensor, k: int) -> None:
    what = f"{len(rows):,} rows of P^{k}"
    check_fits(entries * _BYTES_AN_ENTRY, rows.device, what, _ASK_FOR_BLOCKS.format("rows"))


def _estimated_entries(adjacency: Adjacency, rows: Tensor, k: int) -> float:
    """From random rows, so that a result that cannot fit is refused quickly; 0 if they suggest that it fits."""
    room = memory_of(adjacency.device) / _BYTES_AN_ENTRY
    if len(rows) * adjacency.num_nodes <= room:
        return 0
    evidence = _FULL_ROWS_OF_EVIDENCE * adjacency.num_nodes
    size = min(math.ceil(evidence * len(rows) / room), len(rows))
    sample = rows[torch.from_numpy(np.random.default_rng(0).choice(len(rows), size, replace=False))]
    entries = done = 0
    while done < size and entries < evidence:
        part = sample[done : max(2 * done, _FIRST_SAMPLE)]
        if counted := _counted(adjacency, part, k):
            entries += int(counted[1].sum())
        else:
            entries += sum(int(panel.count_nonzero()) for panel in _panels(adjacency, part, k))
        done += len(part)
    return entries / done * len(rows) if entries >= evidence else 0


def _walks(adjacency: Adjacency, rows: Tensor, k: int) -> SparseRows:
    if counted := _counted(adjacency, rows, k):
        block, sizes = counted
        _check_entries(int(sizes.sum()), rows, k)
        return SparseRows(*(part.to(rows.device) for part in cpu.sparse_walks(block, k, sizes)))
    counts = [rows.new_zeros(1, dtype=torch.int64)]
    columns, values, entries = [rows.new_empty(0)], [rows.new_empty(0, dtype=torch.float32)], 0
    for panel in map(Tensor.contiguous, _panels(adjacency, rows, k)):
        row, column = panel.nonzero(as_tuple=True)
        _check_entries(entries := entries + len(row), rows, k)
        counts.append(panel.count_nonzero(1))
        columns.append(column.int())
        values.append(panel[row, column])
    return SparseRows(torch.cat(counts).cumsum(0), torch.cat(columns), torch.cat(values))


def _counted(adjacency: Adjacency, rows: Tensor, k: int) -> tuple[Block, np.ndarray] | None:
    """The rows as a block on the CPU, and the entries of each, if listing them there beats dense panels."""
    fewest, effort = (1, 1.0) if kernels_for(adjacency.device) is cpu else (_FEWEST_HOST_ROWS, _HOST_EFFORT)
    if len(rows) < fewest:
        return None
    block = _block(adjacency.to(torch.device("cpu")), rows.cpu())
    counts = cpu.count_walks(block, k, effort)
    return None if counts is None else (block, counts)


def _panels(adjacency: Adjacency, rows: Tensor, k: int) -> Iterator[Tensor]:
    for block in _blocks(adjacency, rows):
        yield kernels_for(adjacency.device).dense_walks(block, (k,), scaled=False)[0]


def _block(adjacency: Adjacency, sources: Tensor) -> Block:
    return Block(
        adjacency, sources, torch.tensor([0, adjacency.num_nodes], device="cpu"), adjacency.num_nodes
    )


def _blocks(adjacency: Adjacency, sources: Tensor) -> Iterator[Block]:
    rows = max(_BLOCK_ENTRIES // max(adjacency.num_nodes, 1) // 64, 1) * 64
    for start in range(0, len(sources), rows):
        yield _block(adjacency, sources[start : start + rows])
