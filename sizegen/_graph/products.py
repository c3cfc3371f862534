"""Walks on dense graphs, as matrix products. They are in float64, which neither autocast nor TF32 touches."""

import torch
from torch import Tensor

from sizegen._graph.adjacency import Adjacency, edges_from
from sizegen._graph.block import Block

_MIN_ROWS = 1024  # fewer would not repay expanding P
_MIN_ENTRIES = 1 << 24


def density(block: Block) -> float:
    """The share of pairs that are edges, if the block spans the whole graph as one segment; otherwise 0."""
    n = block.adjacency.num_nodes
    return len(block.adjacency.out_nodes) / n**2 if block.width == n else 0


def fill_walks(block: Block, steps: tuple[int, ...], scaled: bool, out: Tensor) -> None:
    """Writes (steps, rows, n) of P^k, times n if `scaled`. P is expanded a slab of rows at a time."""
    adjacency, n = block.adjacency, block.width
    # An eighth of the rows keeps the float64 arrays near one panel's size.
    height = max(len(block.sources) // 8, _MIN_ROWS, _MIN_ENTRIES // n)
    nodes = torch.arange(n, device=out.device)
    for sources, part in zip(block.sources.split(height), out.split(height, dim=1), strict=True):
        mass = (sources[:, None] == nodes).double()
        for step in range(max(steps) + 1):
            if step == 1:
                mass = _transition_rows(adjacency, sources)
            elif step > 1:
                previous, mass = mass, torch.zeros_like(mass)
                for columns, slab in zip(previous.split(height, dim=1), nodes.split(height), strict=True):
                    mass.addmm_(columns, _transition_rows(adjacency, slab))
            for slot, wanted in enumerate(steps):
                if wanted == step:
                    torch.mul(mass, n if scaled else 1, out=part[slot])


def _transition_rows(adjacency: Adjacency, nodes: Tensor) -> Tensor:
    """Those rows of P, dense."""
    row, edge = edges_from(adjacency, nodes)
    rows = row.new_zeros((len(nodes), adjacency.num_nodes), dtype=torch.float64)
    rows[row, adjacency.out_nodes[edge]] = adjacency.out_probability[edge].double()
    return rows
