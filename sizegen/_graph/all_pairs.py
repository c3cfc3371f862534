"""Whole results for `Graph`'s methods, put together from blocks of rows."""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from sizegen._graph import cpu
from sizegen._graph.adjacency import Adjacency
from sizegen._graph.block import Block, SparseRows
from sizegen._graph.checks import check_fits, memory_of
from sizegen._graph.devices import kernels_for

_BLOCK_ENTRIES = 1 << 26
_BYTES_AN_ENTRY = 8
_SAMPLED_ROWS = 8


def shortest_paths(adjacency: Adjacency, sources: Tensor, dtype: torch.dtype) -> Tensor:
    shape = (len(sources), adjacency.num_nodes)
    what = f"{shape[0]:,} x {shape[1]:,} distances in {dtype}"
    check_fits(shape[0] * shape[1] * dtype.itemsize, adjacency.device, what, "sources")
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
    if shape[0] * shape[1] * _BYTES_AN_ENTRY > memory_of(adjacency.device):
        sample = rows[:: max(len(rows) // _SAMPLED_ROWS, 1)].contiguous()
        entries = len(_walks(adjacency, sample, k).values) / len(sample) * len(rows)
        check_fits(entries * _BYTES_AN_ENTRY, adjacency.device, f"{len(rows):,} rows of P^{k}", "rows")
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


def _walks(adjacency: Adjacency, rows: Tensor, k: int) -> SparseRows:
    if kernels_for(adjacency.device) is cpu and len(rows):
        sparse = cpu.sparse_walks(_block(adjacency, rows), k)
        if sparse is not None:
            return sparse
    counts = [rows.new_zeros(1, dtype=torch.int64)]
    columns, values = [rows.new_empty(0)], [rows.new_empty(0, dtype=torch.float32)]
    for block in _blocks(adjacency, rows):
        panel = kernels_for(adjacency.device).dense_walks(block, (k,), scaled=False)[0].contiguous()
        row, column = panel.nonzero(as_tuple=True)
        counts.append(panel.count_nonzero(1))
        columns.append(column.int())
        values.append(panel[row, column])
    return SparseRows(torch.cat(counts).cumsum(0), torch.cat(columns), torch.cat(values))


def _block(adjacency: Adjacency, sources: Tensor) -> Block:
    return Block(
        adjacency, sources, torch.tensor([0, adjacency.num_nodes], device="cpu"), adjacency.num_nodes
    )


def _blocks(adjacency: Adjacency, sources: Tensor) -> Iterator[Block]:
    rows = max(_BLOCK_ENTRIES // max(adjacency.num_nodes, 1) // 64, 1) * 64
    for start in range(0, len(sources), rows):
        yield _block(adjacency, sources[start : start + rows])
