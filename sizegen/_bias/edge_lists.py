"""Checks and sorts a list of edges. As a torch op, it lets `torch.compile` trace past."""

import torch
from torch import Tensor

from sizegen._modes import OP_TAGS

KEY_BITS = 32  # a pair is `i << KEY_BITS | j`
NO_PAIR = 2**63 - 1

torch.library.define(
    "sizegen::sorted_edges",
    "(Tensor edge_index, SymInt queries, SymInt keys, Tensor? segments, Tensor? key_segments)"
    " -> (Tensor entries, Tensor pairs, Tensor starts)",
    tags=OP_TAGS,
)
sorted_edges = torch.ops.sizegen.sorted_edges.default


@torch.library.impl("sizegen::sorted_edges", "default")
def _sorted_edges(
    edge_index: Tensor, queries: int, keys: int, segments: Tensor | None, key_segments: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each edge's entry, `(E,)`; each entry's pair, `(E + 1,)`; and each query's first entry, `(L + 1,)`.

    The pairs rise. Repeated edges share an entry, and the entries that are left over hold `NO_PAIR`.
    """
    edge_index = edge_index.long().contiguous()
    _check(edge_index, queries, keys, segments, segments if key_segments is None else key_segments)
    listed = edge_index[0] << KEY_BITS | edge_index[1]
    if (listed[1:] > listed[:-1]).all():  # as PyG keeps them
        distinct, entries = listed, torch.arange(len(listed), device=listed.device)
    else:
        ranked, order = listed.sort()
        distinct, ranks = ranked.unique_consecutive(return_inverse=True)
        entries = torch.empty_like(order).scatter_(0, order, ranks)
    pairs = torch.cat([distinct, distinct.new_full((len(listed) + 1 - len(distinct),), NO_PAIR)])
    return (
        entries,
        pairs,
        torch.searchsorted(pairs, torch.arange(queries + 1, device=pairs.device) << KEY_BITS),
    )


@torch.library.register_fake("sizegen::sorted_edges")
def _sorted_edges_shapes(
    edge_index: Tensor, queries: int, keys: int, segments: Tensor | None, key_segments: Tensor | None
) -> tuple[Tensor, ...]:
    edges = edge_index.shape[1]
    return tuple(edge_index.new_empty(size, dtype=torch.int64) for size in (edges, edges + 1, queries + 1))


def _check(
    edge_index: Tensor, queries: int, keys: int, segments: Tensor | None, key_segments: Tensor | None
) -> None:
    if edge_index.numel() == 0:
        return
    ends = torch.stack([edge_index.amin(1), edge_index.amax(1)], 1).tolist()
    for row, ((lowest, highest), count, side) in enumerate(
        zip(ends, (queries, keys), ("queries", "keys"), strict=True)
    ):
        if lowest < 0 or highest >= count:
            raise ValueError(
                f"edge_index[{row}] has the node id {lowest if lowest < 0 else highest}, "
                f"but there are {count} {side}, counted from 0"
            )
    if segments is None or key_segments is None:
        return
    of_query, of_key = (
        torch.repeat_interleave(bounds.diff()).to(ids.device)[ids]
        for bounds, ids in zip((segments, key_segments), edge_index, strict=True)
    )
    crossing = (of_query != of_key).nonzero()
    if len(crossing):
        at = int(crossing[0])
        raise ValueError(
            f"the edge {tuple(edge_index[:, at].tolist())} leads from segment {int(of_query[at])} "
            f"to segment {int(of_key[at])}; no edge may cross the bounds in ptr"
        )
